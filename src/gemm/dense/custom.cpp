#include "gemm/dense/custom.hpp"

#include <algorithm>

#include "gemm/dense/plan.hpp"
#include "runtime/memo.hpp"

namespace tileweft {
namespace detail::dense {
namespace {

/// The best arrangement of the one kernel that the user's program has.
GemmChoice choose_custom(GemmShape shape, const GpuModel& gpu) {
  shape.a = shape.b = Major::k;
  std::vector<GemmChoice> choices = gemm_choices(shape, gpu);
  std::erase_if(choices, [&](const GemmChoice& choice) {
    return choice.kind != KernelKind::dense || choice.tiling.columns != custom_columns(gpu.tier);
  });
  if (choices.empty()) fail(ErrorKind::invalid_argument, "custom_gemm: the result has more than 2^31 tiles");
  return std::ranges::min(choices, {}, [&](const GemmChoice& each) { return estimate_microseconds(each, shape, gpu); });
}

GemmCall plan_custom(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
                     const Launch& launch) {
  constexpr std::string_view operation = "custom_gemm";
  if (!a.device.is_cuda())
    fail(ErrorKind::unsupported, "{}: a is on the CPU, but the function is compiled only for GPUs", operation);
  if (size_of(a.dtype) != 2)
    fail(ErrorKind::wrong_type, "{}: a is {}, but must be f16 or bf16", operation, name_of(a.dtype));
  GemmCall call(operation, a, b, d, options, launch);
  if (call.problem.d().empty()) return call;
  const GpuModel& gpu = model_of(a.device.index);
  const GemmShape shape = shape_of(call.problem, call.queue.processors);
  thread_local Memo<std::pair<GemmShape, int>, GemmChoice> choices;
  const GemmChoice choice = choices.get({shape, a.device.index}, [&] { return choose_custom(shape, gpu); });
  call.plan = plan_gemm(call.problem, choice, gpu, call.queue.processors, call.workspace, true);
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
