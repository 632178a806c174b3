#include "gemm/grouped/steps.hpp"

#include <utility>

#include "copy/copy.hpp"
#include "gemm/grouped/cpu.hpp"
#include "gemm/grouped/launch.hpp"
#include "gemm/w4a16/gather.hpp"
#include "planning/mainloop_setup.hpp"

namespace tileweft::detail::grouped {
namespace {

Matrix staged(Scratch& scratch, Matrix matrix) {
  const Matrix copy = scratch.place(staged_layout(matrix));
  matrix.batches = copy.batches;
  if (!scratch.is_rehearsal()) copy_matrix(scratch.queue(), matrix, copy);
  return copy;
}

Matrix with_loadable_rows(Scratch& scratch, const Matrix& matrix) {
  const bool is_near = matrix.rows == 1 || matrix.row_stride <= RowSource::most_row_elements;
  return matrix.empty() || (is_loadable(matrix) && is_near) ? matrix : staged(scratch, matrix);
}

}  // namespace

GroupList take_list(Scratch& scratch, int groups, std::int64_t rows, int tile_rows) {
  GroupList list{.groups = groups, .tile_rows = Divisor(tile_rows), .rows = scratch.take<GroupRows>(groups + 1)};
  if (tile_rows == 0) return list;
  list.counters = scratch.take<ListCounters>(1);
  list.most_row_tiles = static_cast<int>(std::clamp<std::int64_t>(rows, 1, rows / tile_rows + groups + 1));
  list.bands = scratch.take<Band>(list.most_row_tiles);
  return list;
}

void list_groups(Scratch& scratch, const Matrix& ends, std::int64_t rows, const GroupList& list) {
  if (scratch.is_rehearsal()) return;
  const ListParams params{ends, static_cast<int>(rows), list};
  if (!scratch.is_on_gpu()) return list_on_cpu(params);
  scratch.queue().launch("list_groups", {.blocks = 1, .dependent = true}, params);
}

void move_rows(const Scratch& scratch, const MoveParams& params, std::int64_t most_rows) {
  if (scratch.is_rehearsal() || most_rows == 0) return;
  const Queue& queue = scratch.queue();
  const std::int64_t blocks = std::min<std::int64_t>(ceil_div(most_rows, MoveParams::warps), queue.processors);
  queue.launch("move_rows", {.blocks = static_cast<int>(blocks), .dependent = true}, params);
}

bool sends_from_registers(const Weights& weights) { return !weights.packed; }

bool can_gate(const Queue& queue, const Weights& weights, Gating gating) {
  if (!queue.device.is_cuda()) return false;
  if (weights.packed) return gating == Gating::interleaved;
  // A box of the ups must start at a multiple of 16 bytes.
  const bool is_aligned =
      gating == Gating::interleaved || major_of(weights.matrix) == Major::k || weights.outputs() % 16 == 0;
  return queue.capabilities().has_wgmma && is_aligned;
}

Handover handover_to(const Weights& next) {
  Handover handover{.side = Handover::Side::gives};
  const Matrix& matrix = next.matrix;
  const std::int64_t pieces = 2 * matrix.rows * matrix.columns / Handover::piece_bytes;
  if (next.packed || pieces == 0 || !matrix.is_whole_vectors() || matrix.row_stride != matrix.columns) return handover;
  handover.next_weights = matrix.data;
  handover.group_bytes = 2 * matrix.batch_stride;
  handover.group_pieces = Divisor(static_cast<int>(std::min<std::int64_t>(pieces, 1 << 18)));
  return handover;
}

Handover multiply(Scratch& scratch, GroupedProblem problem, const GroupList& list, const Load& load) {
  if (problem.d.empty()) return {};
  const Queue& queue = scratch.queue();
  if (!scratch.is_on_gpu()) {
    if (!scratch.is_rehearsal()) multiply_on_cpu(problem, list, queue.processors);
    return {};
  }
  Matrix& a = problem.source.matrix;
  Weights& weights = problem.weights;
  const auto operands = [&] { return std::array{a.data, weights.matrix.data, problem.bias.data}; };
  const std::array given = operands();
  if (problem.fetched.addresses != nullptr && (weights.packed || queue.processors == 1)) {
    problem.source.arrived = nullptr;
    move_rows(scratch, {std::exchange(problem.fetched, {}), problem.source, false}, problem.d.rows);
  }
  if (weights.packed && weights.packed->gathers) {
    const Matrix ordered = scratch.matrix(a.dtype, a.rows, weights.packed->positions());
    const auto* const columns =
        reinterpret_cast<const std::int32_t*>(weights.matrix.data + weights.packed->columns_offset());
    if (!scratch.is_rehearsal()) w4a16::gather_columns(queue, a, columns, ordered);
    a = ordered;
  }
  a = with_loadable_rows(scratch, a);
  if (problem.bias.data != nullptr && problem.bias.column_stride != 1) problem.bias = staged(scratch, problem.bias);
  if (!weights.packed && needs_staging(weights.matrix)) weights.matrix = staged(scratch, weights.matrix);
  if (scratch.is_rehearsal()) return {};
  // A kernel that stages an operand would come between the two products.
  if (!queue.capabilities().has_pdl || (problem.handover.side == Handover::Side::takes && operands() != given))
    problem.handover = {};
  const Handover handover = weights.packed ? launch_packed(queue, problem, *weights.packed, list, load)
                                           : launch_dense(queue, problem, list, load);
  if (problem.sent.addresses != nullptr && !sends_from_registers(weights))
    move_rows(scratch, {problem.sent, {problem.d}, true}, problem.d.rows);
  if (handover.side != Handover::Side::gives) return {};
  return {Handover::Side::takes, handover.late_tiles, handover.warps};
}

void multiply_along_rows(Scratch& scratch, WgradProblem problem, const GroupList& list) {
  if (problem.dw.empty()) return;
  const Queue& queue = scratch.queue();
  if (!scratch.is_on_gpu()) {
    if (!scratch.is_rehearsal()) multiply_along_rows_on_cpu(problem, list, queue.processors);
    return;
  }
  if (problem.dw.is_column_major()) problem = {problem.x, problem.dy, problem.dw.transposed()};
  const std::array operands{with_loadable_rows(scratch, problem.dy), with_loadable_rows(scratch, problem.x)};
  if (scratch.is_rehearsal()) return;
  launch_wgrad(queue, {operands[0], operands[1], problem.dw}, list);
}

}  // namespace tileweft::detail::grouped
