#include "planning/mainloop_setup.hpp"

#include "copy/copy.hpp"

namespace tileweft::detail {
namespace {

/// `sharers` blocks load each tile, of `tile_rows` rows, together.
OperandParams set_up_operand(const Queue& queue, const OperandPlan& plan, Matrix operand, int tile_rows, int sharers,
                             std::byte* workspace) {
  if (operand.empty()) return {};  // Then nothing is loaded.
  if (plan.staged_at) {
    const Matrix staged = staged_layout(operand).placed_at(workspace + *plan.staged_at);
    operand.batches = staged.batches;
    copy_matrix(queue, operand, staged);
    operand = staged;
  }
  const bool can_shorten = plan.major == Major::k && tile_rows < wide_cluster_side && queue.capabilities().has_tma;
  const auto rows = static_cast<int>(std::min<std::int64_t>(round_up(operand.rows, 8 * sharers), tile_rows));
  const int loaded_rows = can_shorten ? rows : tile_rows;
  return {.map = plan.major == Major::k
                     ? map_of(queue, operand, loaded_rows / sharers, line_bytes, operand.dtype == DType::f32)
                     : map_of(queue, operand.transposed(), Hopper::depth / sharers),
          .batch_step = operand.batch_stride == 0 ? 0 : 1,
          .loaded_rows = loaded_rows};
}

}  // namespace

TensorMap map_of(const Queue& queue, const Matrix& matrix, int box_lines, int box_bytes, bool rounds_to_tf32) {
  const int element = size_of(matrix.dtype);
  // A dimension of size 1 still needs a valid stride.
  const std::int64_t row_bytes = matrix.rows > 1 ? matrix.row_stride * element : round_up(matrix.columns * element, 16);
  const bool batched = matrix.batch_stride != 0;
  return queue.map(TensorMapLayout{.data = matrix.data,
                                   .element_bytes = element,
                                   .sizes = {matrix.columns, matrix.rows, batched ? matrix.batches : 1},
                                   .stride_bytes = {row_bytes, batched ? matrix.batch_stride * element : row_bytes},
                                   .box = {box_bytes / element, box_lines},
                                   .rounds_to_tf32 = rounds_to_tf32});
}

MainloopParams set_up_mainloop(const Queue& queue, const MainloopPlan& plan, const Matrix& a, const Matrix& b,
                               DType result, std::byte* workspace) {
  const Tiling& tiling = plan.schedule.tiling;
  MainloopParams params{.a = set_up_operand(queue, plan.a, a, tiling.rows, tiling.across, workspace),
                        .b = set_up_operand(queue, plan.b, b, tiling.columns, tiling.down, workspace),
                        .schedule = plan.schedule,
                        .keeps_integers = result == DType::i32};
  // Weights that stream past a few tokens should not push all else out of L2. That gains 3%.
  const bool unbatched = plan.schedule.order.batches == 1;
  params.a.read_once = unbatched && a.rows > b.rows && b.rows <= tiling.cluster_columns();
  params.b.read_once = unbatched && b.rows > a.rows && a.rows <= tiling.cluster_rows();
  return params;
}

StoreParams set_up_store(const Queue& queue, const MainloopPlan& plan, const Output& output, float alpha) {
  const Matrix& d = output.matrix;
  StoreParams params{.map = {},
                     .last_map = {},
                     .way = d.is_column_major() ? StoreParams::Way::sideways : StoreParams::Way::lines,
                     .alpha = alpha,
                     .output = output};
  if (d.is_column_major() && size_of(d.dtype) == 2 && d.transposed().is_whole_vectors() &&
      queue.capabilities().has_tma && !is_loadable(d))
    params.way = StoreParams::Way::turned;
  // TMA would write past the end of a row that is not a whole number of 16-byte vectors.
  if (d.empty() || !is_loadable(d) || !d.is_whole_vectors()) return params;
  params.way = StoreParams::Way::boxes;
  params.is_in_place = std::ranges::any_of(std::span(output.addends).first(output.addend_count),
                                           [&](const Addend& addend) { return addend.matrix.data == d.data; });
  params.map = map_of(queue, d, Hopper::warp_rows);
  const int last_bytes = plan.schedule.tiling.columns * size_of(d.dtype) % line_bytes;
  if (last_bytes > 0) params.last_map = map_of(queue, d, Hopper::warp_rows, last_bytes);
  return params;
}

}  // namespace tileweft::detail
