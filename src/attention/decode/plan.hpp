#pragma once

#include "attention/common/problem.hpp"
#include "attention/decode/params.hpp"
#include "runtime/memory.hpp"
#include "tileweft/decode.hpp"

namespace tileweft::detail::attention {

/// A call on a cache with up to so many queries per sequence always runs on the decode kernel, on one rank or several.
inline constexpr int most_decode_tokens = 16;

/// Whether the decode kernel can take a problem that is not empty. It counts its work with 32 bits.
bool can_decode(const AttentionProblem& problem);

/// The form for queries of equal length, with the last query at the last key.
DecodeForm plain_decode_form(const AttentionProblem& problem, Tier tier);
/// The best form for any problem. `divides` says that the kernel is to share the sequences with the forward kernel.
DecodeForm decode_form(const AttentionProblem& problem, Tier tier, bool divides = false);

DecodeLayout lay_out_decode(const AttentionProblem& problem, const DecodeForm& form, int sms);

/// How the decode kernel and its merge kernel run a problem for which `can_decode` holds.
class DecodePlan {
 public:
  /// Reserves the plan's workspace in `workspace`. A limit on SMs never increases it.
  DecodePlan(const AttentionProblem& problem, const DecodeForm& form, const Queue& queue, WorkspaceLayout& workspace);

  [[nodiscard]] std::string kernel(std::string_view prefix = DecodeParams::name) const {
    return kernel_name(prefix, form_, type_);
  }
  /// `problem` may differ from the planned problem in its outputs.
  void run(const AttentionProblem& problem, std::byte* workspace, const Division& division) const;
  /// Launches the merge kernel after a main kernel with these parameters, if it is needed.
  void merge(const DecodeParams& params) const;

  [[nodiscard]] const DecodeForm& form() const { return form_; }
  [[nodiscard]] Grid grid() const { return {.blocks = layout_.blocks.value(), .dependent = true}; }
  [[nodiscard]] DecodeParams params(const AttentionProblem& problem, std::byte* workspace) const;

 private:
  Queue queue_;
  DecodeForm form_;
  Half type_;
  DecodeLayout layout_;
  std::size_t partials_at_;
  std::size_t splits_at_ = 0;
};

/// The kernels that `decode` would choose.
std::string decode_kernel_for(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                              const DecodeOptions& options);

}  // namespace tileweft::detail::attention
