#include "tileweft/decode.hpp"

#include "attention/kv_cache/problem.hpp"
#include "attention/mixed/plan.hpp"

namespace tileweft {
namespace detail::attention {
namespace {

/// A call, checked and planned.
struct DecodeCall {
  Arguments arguments;
  AttentionProblem problem;
  Queue queue;
  WorkspaceLayout workspace;
  MixedPlan plan;

  DecodeCall(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
             const DecodeOptions& options, const Launch& launch)
      : arguments("decode", q.device, "q"),
        problem(check_decode(arguments, q, k, v, o, options)),
        queue(make_queue("decode", q.device, launch, processor_count(q.device))),
        plan(problem, queue, workspace) {
    arguments.workspace(launch.workspace);
  }
};

}  // namespace

std::string decode_kernel_for(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                              const DecodeOptions& options) {
  return DecodeCall(q, k, v, o, options, {}).plan.kernel();
}

}  // namespace detail::attention

void decode(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
            const DecodeOptions& options, const Launch& launch) {
  const detail::attention::DecodeCall call(q, k, v, o, options, launch);
  call.plan.run(call.problem, claim_workspace("decode", call.workspace, launch.workspace, call.queue).get());
}

std::size_t decode_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                                   const DecodeOptions& options) {
  return detail::attention::DecodeCall(q, k, v, o, options, {}).workspace.bytes();
}

}  // namespace tileweft
