#include "tileweft/attention.hpp"

#include "attention/common/cpu.hpp"
#include "attention/mixed/plan.hpp"
#include "copy/copy.hpp"
#include "kernels/mainloop/params.hpp"
#include "runtime/counters.hpp"

namespace tileweft {
namespace detail::attention {
namespace {

/// A view of the same elements, with the layer and batch dimensions swapped.
Stack exchanged(Stack stack) {
  std::swap(stack.layers, stack.first.batches);
  std::swap(stack.layer_stride, stack.first.batch_stride);
  return stack;
}

/// Launches a copy for each layer, or for each head if there are fewer heads.
void copy_stack(const Queue& queue, const Stack& from, const Stack& to) {
  const bool by_heads = to.first.batches < to.layers;
  const Stack source = by_heads ? exchanged(from) : from;
  const Stack target = by_heads ? exchanged(to) : to;
  for (std::int64_t layer = 0; layer < target.layers; ++layer) copy_matrix(queue, source[layer], target[layer]);
}

/// The five-dimensional tensor map that `AttentionParams` describes.
TensorMap map_of(const Queue& queue, const Stack& stack, int box_rows) {
  const Matrix& first = stack.first;
  const int element = size_of(first.dtype);
  // A dimension of size 1 still needs a valid stride.
  const auto step = [&](std::int64_t size, std::int64_t stride) { return size > 1 ? stride * element : 16; };
  const std::int64_t token = step(first.rows, first.row_stride);
  return queue.map(TensorMapLayout{
      .data = first.data,
      .element_bytes = element,
      .sizes = {first.columns, first.rows, first.rows, first.batches, stack.layers},
      .stride_bytes = {token, token, step(first.batches, first.batch_stride), step(stack.layers, stack.layer_stride)},
      .box = {line_bytes / element, box_rows},
      .rank = 5});
}

/// A call, checked and planned.
struct AttentionCall {
  Arguments arguments;
  AttentionProblem problem;
  Queue queue;
  WorkspaceLayout workspace;
  MixedPlan plan;

  AttentionCall(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                const AttentionOptions& options, const Launch& launch)
      : arguments("attention", q.device, "q"),
        problem(check_attention(arguments, q, k, v, o, options)),
        queue(make_queue("attention", q.device, launch, processor_count(q.device))),
        plan(problem, queue, workspace) {
    arguments.workspace(launch.workspace);
  }
};

}  // namespace

void run_attention(const Queue& queue, const AttentionPlan& plan, const AttentionProblem& problem, std::byte* workspace,
                   const int* least_queries) {
  if (problem.empty()) return;
  if (!queue.device.is_cuda()) return attention_on_cpu(problem, queue.processors);
  const auto input_map = [&](int which, const Stack& input, int box_rows) {
    // An empty input loads as zeros, but needs a valid address. It gets that of counters that always hold 0.
    if (input.empty())
      return map_of(queue, {{reinterpret_cast<std::byte*>(counters_of(queue) + 4), DType::f16, 1, 1, 1}}, box_rows);
    const std::optional<std::size_t> offset = plan.staged_at.at(which);
    if (!offset) return map_of(queue, input, box_rows);
    const Stack staged = staged_layout(input, workspace + *offset);
    copy_stack(queue, input, staged);
    return map_of(queue, staged, box_rows);
  };

  const AttentionParams params{.q = input_map(0, problem.q, AttentionForm::group_rows),
                               .k = plan.form.reads_cache ? TensorMap{} : input_map(1, problem.k, plan.form.keys),
                               .v = plan.form.reads_cache ? TensorMap{} : input_map(2, problem.v, plan.form.keys),
                               .setting = static_cast<const AttentionSetting&>(problem),
                               .o_is_aligned = is_loadable(problem.o) && problem.o.first.is_whole_vectors(),
                               .tile_bound = plan.tile_bound,
                               .sorted_tiles = plan.sorted_tiles,
                               .counters = plan.is_persistent ? counters_of(queue) : nullptr,
                               .least_queries = least_queries,
                               .cache = cached_keys(problem)};
  queue.launch(plan.kernel, {.blocks = plan.blocks, .dependent = true}, params);
}

std::string attention_kernel_for(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                                 const AttentionOptions& options) {
  return AttentionCall(q, k, v, o, options, {}).plan.kernel();
}

}  // namespace detail::attention

void attention(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
               const AttentionOptions& options, const Launch& launch) {
  const detail::attention::AttentionCall call(q, k, v, o, options, launch);
  call.plan.run(call.problem, claim_workspace("attention", call.workspace, launch.workspace, call.queue).get());
}

std::size_t attention_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                                      const AttentionOptions& options) {
  return detail::attention::AttentionCall(q, k, v, o, options, {}).workspace.bytes();
}

}  // namespace tileweft
