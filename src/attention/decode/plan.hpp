#pragma once

#include "attention/decode/params.hpp"
#include "attention/forward/plan.hpp"
#include "tileweft/decode.hpp"

namespace tileweft::detail::attention {

/// A call with more queries per sequence than this runs on the forward attention kernel.
inline constexpr int most_decode_tokens = 16;

/// How attention over a KV cache runs on one device.
class DecodePlan {
 public:
  /// Reserves the plan's workspace in `workspace`. A limit on SMs never increases it.
  DecodePlan(const Arguments& arguments, const AttentionProblem& problem, const Queue& queue,
             WorkspaceLayout& workspace);

  [[nodiscard]] const std::string& kernel() const { return kernel_; }
  /// `problem` may differ from the planned problem in its outputs.
  void run(const AttentionProblem& problem, std::byte* workspace) const;

  /// Unset unless the plan uses the decode kernel.
  [[nodiscard]] const std::optional<DecodeForm>& form() const { return form_; }
  [[nodiscard]] Grid grid() const { return {.blocks = layout_.blocks.value(), .dependent = true}; }
  [[nodiscard]] DecodeParams params(const AttentionProblem& problem, std::byte* workspace) const;

 private:
  Queue queue_;
  std::string kernel_;
  AttentionPlan attention_;  ///< Used if there is no `form_`.
  std::optional<DecodeForm> form_;
  DecodeLayout layout_;
  std::size_t partials_at_ = 0;
  std::size_t splits_at_ = 0;
};

/// The kernel that `decode` would choose.
std::string decode_kernel_for(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                              const DecodeOptions& options);

}  // namespace tileweft::detail::attention
