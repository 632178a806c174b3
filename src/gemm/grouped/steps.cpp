#include "gemm/grouped/steps.hpp"

#include <utility>

#include "copy/copy.hpp"
#include "gemm/grouped/cpu.hpp"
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

RowSchedule row_schedule(const GroupList& list, int columns, std::int64_t outputs, std::int64_t steps) {
  return {{.tiling = {.columns = columns, .rows = list.tile_rows}, .order = {}, .k_steps = static_cast<int>(steps)},
          list,
          Divisor(static_cast<int>(ceil_div(outputs, columns)))};
}

/// No more blocks than there can be tiles.
int blocks_for(const RowSchedule& schedule, std::int64_t rows, int places) {
  const std::int64_t row_tiles = std::min(rows, rows / schedule.list.tile_rows + schedule.list.groups + 1);
  return static_cast<int>(std::min<std::int64_t>(row_tiles * schedule.column_tiles.value(), places));
}

/// Whether most weights are read by one row tile, and so need not stay in L2.
bool reads_weights_once(const Load& load, int tile_rows) {
  return load.row_tiles(tile_rows) < 1.1 * load.row_tiles(std::numeric_limits<int>::max());
}

/// A tail reaches past the matrix's end, but no load does.
Matrix tails_of(Matrix matrix) {
  if (matrix.rows == 1) matrix.row_stride = round_up(matrix.columns, 8);
  matrix.batches = matrix.rows;
  matrix.batch_stride = matrix.row_stride;
  return matrix;
}

StoreParams store_to(const Queue& queue, const Matrix& d, int tile_columns) {
  return set_up_store(
      queue,
      {.type = d.dtype, .a = {}, .b = {}, .schedule = {.tiling = {.columns = tile_columns}, .order = {}, .k_steps = 0}},
      Output(d), 1);
}

void launch_dense(const Queue& queue, const GroupedProblem& problem, const GroupList& list, const Load& load) {
  const Matrix& a = problem.source.matrix;
  const Matrix& b = problem.weights.matrix;
  const TileForm form =
      choose_form(load, problem.weights, list.tile_rows, model_of(queue.device.index), queue.processors);
  const bool has_tma = queue.capabilities().has_tma;
  Matrix d = problem.d;
  d.batch_stride = 0;
  GroupedParams params{
      .mainloop = {{}, {}, row_schedule(list, form.columns, b.rows, ceil_div(b.columns, Hopper::depth))},
      .store = store_to(queue, d, form.columns / (problem.gate.is_on() ? 2 : 1)),
      .source = problem.source,
      // TMA would load a whole box for each few rows.
      .gathers = !has_tma || problem.source.indices != nullptr || form.rows == Hopper::short_rows,
      .bias = problem.bias,
      .gate = problem.gate,
      .outputs = static_cast<int>(b.rows),
      .fetched = problem.fetched,
      .row_addresses = problem.sent.addresses};
  // A twelfth of the SMs have enough loads in flight to fill NVLink.
  const int fetching = problem.fetched.addresses == nullptr ? 0 : ceil_div(queue.processors, 12);
  params.mainloop.schedule.fetching_blocks = fetching;
  params.mainloop.schedule.skips = load.rows < 1.5 * form.rows * load.groups || b.columns < 1024;
  if (!b.empty()) {
    params.mainloop.a.map = map_of(queue, a, Hopper::short_rows);
    params.mainloop.b = {
        .map = form.b == Major::k ? map_of(queue, b, form.columns / 2) : map_of(queue, b.transposed(), Hopper::depth),
        .batch_step = b.batch_stride == 0 ? 0 : 1,
        .read_once = reads_weights_once(load, form.rows)};
  }
  queue.launch(kernel_name(gemm_name, queue.tier(), a.dtype, form),
               {.blocks = fetching + blocks_for(params.mainloop.schedule, problem.d.rows, queue.processors - fetching),
                .cluster_blocks = 1,
                .dependent = true},
               params);
}

void launch_packed(const Queue& queue, const GroupedProblem& problem, const quant::PackedLayout& packed,
                   const GroupList& list, const Load& load) {
  const w4a16::W4Form form{list.tile_rows, queue.tier()};
  const auto lines = static_cast<int>(packed.lines());
  const GroupedW4Params params{.schedule = row_schedule(list, form.outputs, packed.n, packed.steps),
                               .source = problem.source,
                               .weight = {.data = problem.weights.matrix.data,
                                          .weight_tile = packed.weight_tile,
                                          .weight_tile_bytes = packed.weight_tile.bytes(),
                                          .lines = lines,
                                          .batch_lines = lines,
                                          .read_once = reads_weights_once(load, form.tokens),
                                          .read_early = false},
                               .stages = form.stages(packed.weight_tile),
                               .bias = problem.bias,
                               .gate = problem.gate,
                               .output = Output(problem.d)};
  queue.launch(w4_kernel_name(form, problem.source.matrix.dtype == DType::f16 ? Half::f16 : Half::bf16),
               {.blocks = blocks_for(params.schedule, problem.d.rows, queue.most_blocks(form.blocks_per_sm())),
                .dependent = true},
               params);
}

}  // namespace

GroupList take_list(Scratch& scratch, int groups, std::int64_t rows, int tile_rows) {
  GroupList list{.groups = groups, .tile_rows = tile_rows, .rows = scratch.take<GroupRows>(groups + 1)};
  if (tile_rows == 0) return list;
  list.row_tiles = scratch.take<int>(1);
  list.bands = scratch.take<Band>(rows / tile_rows + groups + 1);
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

void multiply(Scratch& scratch, GroupedProblem problem, const GroupList& list, const Load& load) {
  if (problem.d.empty()) return;
  const Queue& queue = scratch.queue();
  if (!scratch.is_on_gpu()) {
    if (!scratch.is_rehearsal()) multiply_on_cpu(problem, list, queue.processors);
    return;
  }
  Matrix& a = problem.source.matrix;
  Weights& weights = problem.weights;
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
  if (scratch.is_rehearsal()) return;
  weights.packed ? launch_packed(queue, problem, *weights.packed, list, load)
                 : launch_dense(queue, problem, list, load);
  if (problem.sent.addresses != nullptr && !sends_from_registers(weights))
    move_rows(scratch, {problem.sent, {problem.d}, true}, problem.d.rows);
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
  const Matrix& dw = problem.dw;
  const std::int64_t rows = problem.x.rows;
  const TileForm form = queue.capabilities().has_wgmma ? wgrad_forms.front() : portable_wgrad_forms.front();
  Schedule schedule = plan_schedule({.columns = form.columns}, dw.batches, dw.rows, dw.columns, rows, {.of_rows = true},
                                    queue.processors);
  schedule.clusters = std::min(schedule.clusters, schedule.order.count());
  const auto operand = [&](const Matrix& matrix) {
    const Matrix mapped = queue.capabilities().has_tma ? tails_of(matrix) : matrix;
    return OperandParams{.map = rows == 0 ? TensorMap{} : map_of(queue, mapped, Hopper::depth), .batch_step = 1};
  };
  queue.launch(kernel_name(wgrad_name, queue.tier(), problem.x.dtype, form),
               {.blocks = schedule.clusters, .cluster_blocks = 1, .dependent = true},
               WgradParams{.mainloop = {operand(operands[0]), operand(operands[1]), {schedule, list.rows}},
                           .store = store_to(queue, dw, form.columns)});
}

}  // namespace tileweft::detail::grouped
