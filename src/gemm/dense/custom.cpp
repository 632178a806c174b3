#include "gemm/dense/custom.hpp"

#include "gemm/dense/plan.hpp"

namespace tileweft {
namespace detail::dense {
namespace {

GemmCall plan_custom(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
                     const Launch& launch) {
  constexpr std::string_view operation = "custom_gemm";
  if (!a.device.is_cuda())
    fail(ErrorKind::unsupported, "{}: a is on the CPU, but the function is compiled only for GPUs", operation);
  if (size_of(a.dtype) != 2)
    fail(ErrorKind::wrong_type, "{}: a is {}, but must be f16 or bf16", operation, name_of(a.dtype));
  if (options.norm || options.gating != Gating::none)
    fail(ErrorKind::unsupported, "{}: a norm or gating is given, but only gemm and w4a16_gemm take them", operation);
  GemmCall call(operation, a, b, d, options, launch);
  plan_for_tile(call, operation, custom_columns(call.queue.tier()));
  return call;
}

}  // namespace

void run_custom_gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
                     const Launch& launch, const std::function<void(const CustomCall&)>& start) {
  const GemmCall call = plan_custom(a, b, d, options, launch);
  if (call.problem.d().empty()) return;
  const Memory workspace = claim_workspace("custom_gemm", call.workspace, launch.workspace, call.queue);
  start({.params = set_up_gemm(call.queue, call.plan, call.problem, workspace.get()),
         .tier = call.queue.tier(),
         .type = a.dtype,
         .transposed = call.plan.transposed,
         .launch = [&](const Kernel& kernel, const void* params) {
           call.queue.launch_foreign(kernel, call.plan.grid(), params);
         }});
}

}  // namespace detail::dense

std::size_t custom_gemm_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                        const GemmOptions& options) {
  return detail::dense::plan_custom(a, b, d, options, {}).workspace.bytes();
}

}  // namespace tileweft
