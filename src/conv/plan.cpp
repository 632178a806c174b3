#include "conv/plan.hpp"

#include "conv/depthwise.hpp"
#include "runtime/memo.hpp"

namespace tileweft::detail::conv {
namespace {

/// As [groups, filters, weights], if the strides allow.
std::optional<Matrix> as_filters(const Stack& weights, int groups) {
  const Matrix& filter = weights.first;
  std::int64_t size = 1;
  std::int64_t stride = 1;
  for (const auto& [count, step] : {std::pair(filter.columns, filter.column_stride),
                                    {filter.rows, filter.row_stride},
                                    {filter.batches, filter.batch_stride}}) {
    if (count == 1) continue;
    if (size == 1) stride = step;
    if (step != size * stride) return std::nullopt;
    size *= count;
  }
  const std::int64_t filters = weights.layers / groups;
  return Matrix{
      filter.data,          filter.dtype, groups, filters, size, groups > 1 ? filters * weights.layer_stride : 0,
      weights.layer_stride, stride};
}

bool streams_past_cache(const WgradShape& shape) {
  constexpr double flops_per_byte = 220;  // Where an H100's tensor cores and its memory take equally long.
  const double flops = 2.0 * shape.bundles * shape.filters * shape.weights * shape.steps * box_side;
  return shape.input_bytes > 30 << 20 && flops < flops_per_byte * static_cast<double>(shape.input_bytes);
}

std::optional<Output> output_in_batches(const WgradProblem& problem, int batches) {
  const std::optional<Matrix> dw = as_filters(problem.dw, batches);
  const std::optional<Matrix> c = problem.c ? as_filters(*problem.c, batches) : std::nullopt;
  if (!dw || (problem.c && !c)) return std::nullopt;
  Output output(*dw);
  if (c) output.add(*c, problem.beta);
  return output;
}

std::optional<Output> output_of(const WgradProblem& problem, const WgradOperands& operands) {
  const bool has_only_weights =
      operands.x.bundle_channels == problem.group_channels() && operands.x.is_dense() && operands.dy.walked_h.taps == 1;
  return has_only_weights ? output_in_batches(problem, problem.groups) : std::nullopt;
}

std::optional<WgradPlan> plan_depthwise(const WgradProblem& problem, int sms, WorkspaceLayout& workspace) {
  const std::optional<DepthwiseWork> work = depthwise_work_of(problem, sms);
  const std::optional<Output> output = work ? output_in_batches(problem, 1) : std::nullopt;
  if (!work || !output) return std::nullopt;
  const WgradOperands operands{plain_operand(problem.x), plain_operand(problem.dy)};
  const Matrix partials = padded_matrix(DType::f32, work->slices, problem.filter_size(), problem.groups);
  return WgradPlan{.kernel = work->form.kernel(problem.x.first.dtype),
                   .choice = {.tiling = {}, .swapped = true, .slices = work->slices},
                   .operands = operands,
                   .work = *work,
                   .partials = partials,
                   .output = output,
                   .stores_output = false,
                   .streams_past_cache = false,
                   .x_at = workspace.reserve(operands.x.staged_bytes()),
                   .dy_at = workspace.reserve(operands.dy.staged_bytes()),
                   .partials_at = workspace.reserve(padded_bytes(partials))};
}

/// Plans a dense product for each image, whose results are the slices.
std::optional<WgradPlan> plan_planes(const WgradProblem& problem, const Queue& queue, WorkspaceLayout& workspace) {
  const std::optional<dense::GemmProblem> products = plane_products(problem);
  const std::optional<Output> output = products ? output_in_batches(problem, 1) : std::nullopt;
  if (!products || !output) return std::nullopt;
  const dense::GemmPlan work = dense::plan_gemm(*products, queue, workspace);
  return WgradPlan{.kernel = work.kernel,
                   .choice = {.tiling = {}, .swapped = false, .slices = static_cast<int>(problem.x.layers)},
                   .operands = {plain_operand(problem.x), plain_operand(problem.dy)},
                   .work = work,
                   .partials = products->d(),
                   .output = output,
                   .stores_output = false,
                   .streams_past_cache = false,
                   .x_at = 0,
                   .dy_at = 0,
                   .partials_at = workspace.reserve(padded_bytes(products->d()))};
}

/// Whether a pointwise layer is better off as a dense GEMM: if that splits K within pairs of blocks, where slices would
/// need a second kernel. A limit on SMs does not count, so that it cannot change the size of the workspace.
bool prefers_dense(const dense::GemmShape& dense_shape, WgradShape shape, const GpuModel& gpu) {
  shape.sms = gpu.sms();
  return dense::choose_gemm(dense_shape, gpu).tiling.splits == 2 && choose_wgrad(shape, gpu).slices > 1;
}

std::optional<WgradPlan> plan_pointwise(const WgradProblem& problem, const WgradShape& shape, const Queue& queue,
                                        WorkspaceLayout& workspace) {
  const WgradOperands operands = operands_of(problem);
  const std::optional<Output> output = output_of(problem, operands);
  const std::optional<dense::GemmProblem> product =
      output && shape.is_plain ? pointwise_product(problem, *output) : std::nullopt;
  if (!product) return std::nullopt;
  thread_local Memo<std::tuple<dense::GemmShape, WgradShape, int>, bool> verdicts;
  const GpuModel& gpu = model_of(queue.device.index);
  const dense::GemmShape dense_shape = dense::shape_of(*product, gpu.sms());
  if (!verdicts.get({dense_shape, shape, queue.device.index}, [&] { return prefers_dense(dense_shape, shape, gpu); }))
    return std::nullopt;
  const dense::GemmPlan work = dense::plan_gemm(*product, queue, workspace);
  return WgradPlan{.kernel = work.kernel,
                   .choice = {.tiling = {}, .swapped = false, .slices = 1},
                   .operands = operands,
                   .work = work,
                   .partials = {},
                   .output = output,
                   .stores_output = true,
                   .streams_past_cache = false,
                   .x_at = 0,
                   .dy_at = 0,
                   .partials_at = 0};
}

}  // namespace

WgradShape shape_of(const WgradProblem& problem, int sms, Tier tier) {
  const WgradOperands operands = operands_of(problem);
  const std::optional<Output> output = output_of(problem, operands);
  const auto touched = [](const ConvAxis& axis) {
    return std::min<std::int64_t>(axis.size, std::int64_t{axis.positions()} * axis.taps);
  };
  const std::int64_t x_elements = problem.x.layers * touched(problem.h) * touched(problem.w) * problem.x.first.columns;
  return {.bundles = operands.x.bundles,
          .filters = operands.dy.extent(),
          .weights = operands.x.extent(),
          .steps = operands.steps(),
          .is_plain = output && output->matrix.column_stride == 1 && !output->matrix.is_column_major(),
          .input_bytes = 2 * (x_elements + problem.pixels() * problem.dw.layers),
          .slices = problem.slices,
          .sms = sms,
          .tier = tier};
}

WgradPlan plan_wgrad(const WgradProblem& problem, const WgradChoice& choice, int sms, Tier tier,
                     WorkspaceLayout& workspace) {
  const WgradShape shape = shape_of(problem, sms, tier);
  const WgradOperands operands = operands_of(problem);
  const Matrix partials = partials_of(choice, shape);
  const DType type = problem.x.first.dtype;
  return {
      .kernel = kernel_name(wgrad_name, tier, type, {choice.tiling.columns, Major::mn, Major::mn, choice.tiling.rows}),
      .choice = choice,
      .operands = operands,
      .work = schedule_of(choice, shape),
      .partials = partials,
      .output = output_of(problem, operands),
      .stores_output = choice.slices == 1 && shape.is_plain && !choice.swapped,
      .streams_past_cache = streams_past_cache(shape),
      .x_at = workspace.reserve(operands.x.staged_bytes()),
      .dy_at = workspace.reserve(operands.dy.staged_bytes()),
      .partials_at = workspace.reserve(padded_bytes(partials))};
}

WgradPlan plan_wgrad(const WgradProblem& problem, const Queue& queue, WorkspaceLayout& workspace) {
  if (std::optional<WgradPlan> plan = plan_depthwise(problem, queue.processors, workspace)) return *std::move(plan);
  if (std::optional<WgradPlan> plan = plan_planes(problem, queue, workspace)) return *std::move(plan);
  thread_local Memo<std::pair<WgradShape, int>, WgradChoice> choices;
  const WgradShape shape = shape_of(problem, queue.processors, queue.tier());
  if (std::optional<WgradPlan> plan = plan_pointwise(problem, shape, queue, workspace)) return *std::move(plan);
  const int gpu = queue.device.index;
  const WgradChoice choice = choices.get({shape, gpu}, [&] { return choose_wgrad(shape, model_of(gpu)); });
  return plan_wgrad(problem, choice, queue.processors, queue.tier(), workspace);
}

}  // namespace tileweft::detail::conv
