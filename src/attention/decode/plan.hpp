#pragma once

#include "attention/decode/params.hpp"
#include "attention/forward/plan.hpp"
#include "tileweft/decode.hpp"

namespace tileweft::detail::attention {

/// More queries than this in a sequence run on the attention kernel.
inline constexpr int most_decode_tokens = 16;

/// How an attention over a cache runs on one device.
class DecodePlan {
 public:
  /// What it needs of workspace is added to `workspace`. A limit on SMs never raises that.
  DecodePlan(const Arguments& arguments, const AttentionProblem& problem, const Queue& queue,
             WorkspaceLayout& workspace);

  [[nodiscard]] const std::string& kernel() const { return kernel_; }
  /// The problem may have other outputs than the one that was planned.
  void run(const AttentionProblem& problem, std::byte* workspace) const;

  /// Unset unless it runs on the decode kernel.
  [[nodiscard]] const std::optional<DecodeForm>& form() const { return form_; }
  [[nodiscard]] Grid grid() const { return {.blocks = layout_.blocks.value(), .dependent = true}; }
  [[nodiscard]] DecodeParams params(const AttentionProblem& problem, std::byte* workspace) const;

 private:
  Queue queue_;
  std::string kernel_;
  std::optional<AttentionPlan> attention_;
  std::optional<DecodeForm> form_;
  DecodeLayout layout_;
  std::size_t partials_at_ = 0;
  std::size_t splits_at_ = 0;
};

/// The kernel that `decode` would choose.
std::string decode_kernel_for(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                              const DecodeOptions& options);

}  // namespace tileweft::detail::attention
