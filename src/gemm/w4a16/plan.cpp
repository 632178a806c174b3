#include "gemm/w4a16/plan.hpp"

#include <utility>

#include "gemm/w4a16/gemv/plan.hpp"
#include "planning/mainloop_plan.hpp"
#include "runtime/memo.hpp"

namespace tileweft::detail::w4a16 {

W4Shape shape_of(const W4Problem& problem, int sms) {
  return {.batches = problem.y().batches,
          .tokens = problem.y().rows,
          .lines = problem.weight.lines(),
          .steps = problem.weight.steps,
          .weight_tile_bytes = problem.weight.weight_tile.bytes(),
          .sms = std::max(sms, 2)};
}

Matrix staged_x(const W4Problem& problem) {
  Matrix x = problem.x;
  if (problem.weight.gathers) x.columns = problem.weight.positions();
  return staged_layout(x);
}

W4Plan plan_w4a16(const W4Problem& problem, const W4Choice& choice, int sms, WorkspaceLayout& workspace) {
  const W4Shape shape = shape_of(problem, sms);
  const bool stages = !problem.x.empty() && (problem.weight.gathers || !is_loadable(problem.x));
  const auto x_at = stages ? std::optional(workspace.reserve(padded_bytes(staged_x(problem)))) : std::nullopt;
  if (choice.is_gemv)
    return {GemvParams::kernel(problem.x.dtype, gemv_form(shape, problem)), choice.form, shape, std::nullopt, x_at, 0};
  const Work work = work_of(choice, shape);
  // After a gather, blocks are placed as SMs fall free, and clusters are placed by GPC. Some SMs would take two blocks,
  // and the GEMM would last up to twice as long.
  const bool alone = (problem.weight.gathers || choice.splits > 1) && work.blocks() <= sms;
  return {.kernel = choice.form.kernel(problem.x.dtype == DType::f16 ? Half::f16 : Half::bf16, alone),
          .form = choice.form,
          .shape = shape,
          .work = work,
          .x_at = x_at,
          .partials_at = workspace.reserve(partial_bytes(choice, shape))};
}

bool can_fuse_norm(const W4Problem& problem, const Queue& queue) {
  return queue.device.is_cuda() && queue.capabilities().has_wgmma && !problem.y().empty() &&
         gemv_form(shape_of(problem, queue.processors), problem) == GemvForm::with_norm;
}

W4Plan plan_w4a16(const W4Problem& problem, const Queue& queue, WorkspaceLayout& workspace) {
  thread_local Memo<std::pair<W4Shape, int>, W4Choice> choices;
  const W4Shape shape = shape_of(problem, queue.processors);
  const int gpu = queue.device.index;
  // The cost model is for a call on its own. Within a model's layers, the GEMV hides its start and its norm.
  if (queue.capabilities().has_wgmma && gemv_form(shape, problem) != GemvForm::alone)
    return plan_w4a16(problem, {.form = w4_forms.front(), .places = shape.sms, .is_gemv = true}, shape.sms, workspace);
  const W4Choice choice = choices.get({shape, gpu}, [&] { return choose_w4(shape, model_of(gpu)); });
  return plan_w4a16(problem, choice, queue.processors, workspace);
}

}  // namespace tileweft::detail::w4a16
