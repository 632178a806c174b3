#include "attention/kv_cache/problem.hpp"
#include "attention/mixed/plan.hpp"
#include "attention/rotary/decode_params.hpp"
#include "attention/rotary/rotate.hpp"

namespace tileweft {
namespace detail::attention {
namespace {

/// A call of `append_and_decode`, checked and planned.
class AppendAndDecodeCall {
 public:
  static constexpr std::string_view operation = "append_and_decode";

  AppendAndDecodeCall(const NewTokens& tokens, const Tensor& k, const Tensor& v, const Tensor& o, DecodeOptions options,
                      const Launch& launch)
      : rotation_(check_rotation(tokens, k, v, o, options, launch)),
        problem_([&] {
          Arguments arguments(operation, tokens.q.device, "q");
          options.appended = rotation_.tokens;
          const AttentionProblem problem = check_decode(arguments, tokens.q, k, v, o, options);
          arguments.workspace(launch.workspace);
          return problem;
        }()),
        queue_(make_queue(operation, k.device, launch, processor_count(k.device))) {
    if (can_fuse()) {
      fused_.emplace(problem_, plain_decode_form(problem_, queue_.tier()), queue_, workspace);
      return;
    }
    problem_.q = staged_layout(problem_.q, nullptr);
    rotated_at_ = workspace.reserve(padded_bytes(problem_.q.first) * problem_.q.layers);
    unfused_.emplace(problem_, queue_, workspace);
  }

  void run(Workspace given) {
    const Memory memory = claim_workspace(operation, workspace, given, queue_);
    if (fused_) {
      const RotaryDecodeParams params{fused_->params(problem_, memory.get()),
                                      rotation_.angles,
                                      rotation_.q.norm,
                                      rotation_.k.norm,
                                      rotation_.k.from,
                                      rotation_.v.from};
      queue_.launch(fused_->kernel(RotaryDecodeParams::name), fused_->grid(), params);
      fused_->merge(params);
    } else if (unfused_) {
      problem_.q.first.data = memory.get() + rotated_at_;
      rotation_.q.to = rows_of(problem_.q);
      run_rotate(queue_, rotation_, problem_.q.first.dtype);
      unfused_->run(problem_, memory.get());
    }
  }

  WorkspaceLayout workspace;

 private:
  static RotateParams check_rotation(const NewTokens& tokens, const Tensor& k, const Tensor& v, const Tensor& o,
                                     const DecodeOptions& options, const Launch& launch) {
    Arguments arguments(operation, tokens.q.device, "q");
    if (!options.cache_seqlens || options.appended != 0 || options.cu_seqlens_q)
      arguments.reject("the options must have cache_seqlens, and neither appended nor cu_seqlens_q");
    const AppendProblem append =
        check_append(arguments, tokens.k, tokens.v, k, v, *options.cache_seqlens, options.block_table);
    RotateParams params = check_rotary(arguments, tokens.q, tokens.k, tokens.rotary);
    params.q.from = rows_of(heads_of(arguments, "q", tokens.q));
    if (o.sizes.size() == 4) arguments.floats("o", o, true);
    arguments.workspace(launch.workspace);
    params.k = {rows_of(append.new_k), rows_of(append.k), params.k.heads, params.k.norm, true, true};
    params.v = {rows_of(append.new_v), rows_of(append.v), params.k.heads, std::nullopt, false, true};
    params.cache = append.cache;
    return params;
  }

  [[nodiscard]] bool can_fuse() const {
    return queue_.device.is_cuda() && queue_.capabilities().has_pdl && !problem_.empty() &&
           problem_.queries.tokens == 1 && problem_.queries.heads <= problem_.keys.heads * DecodeForm::tile_rows &&
           can_decode(problem_);
  }

  RotateParams rotation_;
  AttentionProblem problem_;
  Queue queue_;
  std::optional<DecodePlan> fused_;
  std::optional<MixedPlan> unfused_;  ///< It follows the rotation's own kernel, which leaves q in workspace.
  std::size_t rotated_at_ = 0;
};

}  // namespace
}  // namespace detail::attention

void append_and_decode(const NewTokens& tokens, const Tensor& k, const Tensor& v, const Tensor& o,
                       const DecodeOptions& options, const Launch& launch) {
  detail::attention::AppendAndDecodeCall(tokens, k, v, o, options, launch).run(launch.workspace);
}

std::size_t append_and_decode_workspace_bytes(const NewTokens& tokens, const Tensor& k, const Tensor& v,
                                              const Tensor& o, const DecodeOptions& options) {
  return detail::attention::AppendAndDecodeCall(tokens, k, v, o, options, {}).workspace.bytes();
}

}  // namespace tileweft
