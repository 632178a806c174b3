#include "gemm/grouped/launch.hpp"

#include "planning/mainloop_setup.hpp"

namespace tileweft::detail::grouped {
namespace {

/// A product's tiles, and its grid.
struct Work {
  RowSchedule schedule;
  int blocks;
};

/// `places` blocks fit on the GPU, and each has so many consumer `warps`.
Work share_work(const GroupedProblem& problem, const GroupList& list, const Load& load, int columns, std::int64_t steps,
                int places, int warps, bool draws) {
  const int rows = list.tile_rows.value();
  const std::int64_t tiles_across = ceil_div(problem.weights.outputs(), columns);
  const std::int64_t span_tiles = draws ? choose_span_tiles(load.row_tiles(rows), tiles_across, steps, places) : 1;
  const auto spans_across = static_cast<int>(ceil_div(tiles_across, span_tiles));
  // A twelfth of the SMs have enough loads in flight to fill NVLink.
  const int fetching = problem.fetched.addresses == nullptr ? 0 : ceil_div(places, 12);
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(fetching + std::int64_t{list.most_row_tiles} * spans_across, places));
  Handover handover = problem.handover;
  if (handover.side == Handover::Side::gives) {
    handover.late_tiles = ceil_div(blocks, spans_across);
    handover.warps = blocks * warps;
  }
  return {{{.tiling = {.columns = columns, .rows = rows}, .order = {}, .k_steps = static_cast<int>(steps)},
           list,
           static_cast<int>(problem.weights.outputs()),
           static_cast<int>(span_tiles * columns),
           Divisor(spans_across),
           &list.counters->drawn.at(problem.turn),
           handover,
           fetching},
          blocks};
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

}  // namespace

Handover launch_dense(const Queue& queue, const GroupedProblem& problem, const GroupList& list, const Load& load) {
  const Matrix& a = problem.source.matrix;
  const Matrix& b = problem.weights.matrix;
  const TileForm form =
      choose_form(load, problem.weights, list.tile_rows.value(), problem.handover.side == Handover::Side::gives,
                  model_of(queue.device.index), queue.processors);
  const bool has_tma = queue.capabilities().has_tma;
  const Work work = share_work(problem, list, load, form.columns, ceil_div(b.columns, Hopper::depth), queue.processors,
                               form.rows / Hopper::warp_rows, has_tma);
  Matrix d = problem.d;
  d.batch_stride = 0;
  if (problem.gate.is_on()) d.columns = round_up(d.columns, 8);  // TMA stores whole vectors.
  GroupedParams params{.mainloop = {{}, {}, work.schedule},
                       .store = store_to(queue, d, form.columns / (problem.gate.is_on() ? 2 : 1)),
                       .source = problem.source,
                       // TMA would load a whole box for each few rows.
                       .gathers = !has_tma || problem.source.indices != nullptr || form.rows == Hopper::short_rows,
                       .bias = problem.bias,
                       .gate = problem.gate,
                       .outputs = static_cast<int>(b.rows),
                       .fetched = problem.fetched,
                       .row_addresses = problem.sent.addresses};
  RowSchedule& schedule = params.mainloop.schedule;
  schedule.skips = load.rows < 1.5 * form.rows * load.groups || b.columns < 1024;
  schedule.staggers = !schedule.skips;  // A warpgroup that skips a tile would miss the barrier.
  if (!reads_weights_once(load, form.rows)) schedule.handover.next_weights = nullptr;
  schedule.handover.spare_rows = params.gathers ? 0 : Hopper::short_rows - 1;
  if (!b.empty()) {
    params.mainloop.a.map = map_of(queue, a, Hopper::short_rows);
    params.mainloop.b = {
        .map = form.b == Major::k ? map_of(queue, b, form.columns / 2) : map_of(queue, b.transposed(), Hopper::depth),
        .batch_step = b.batch_stride == 0 ? 0 : 1,
        .read_once = reads_weights_once(load, form.rows)};
  }
  queue.launch(kernel_name(gemm_name, queue.tier(), a.dtype, form),
               {.blocks = work.blocks, .cluster_blocks = 1, .dependent = true}, params);
  return schedule.handover;
}

Handover launch_packed(const Queue& queue, const GroupedProblem& problem, const quant::PackedLayout& packed,
                       const GroupList& list, const Load& load) {
  const w4a16::W4Form form{list.tile_rows.value(), queue.tier()};
  Work work = share_work(problem, list, load, form.outputs, packed.steps, queue.most_blocks(form.blocks_per_sm()),
                         form.warps(), true);
  work.schedule.staggers = true;
  const auto lines = static_cast<int>(packed.lines());
  const GroupedW4Params params{.schedule = work.schedule,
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
               {.blocks = work.blocks, .dependent = true}, params);
  return work.schedule.handover;
}

void launch_wgrad(const Queue& queue, const WgradProblem& problem, const GroupList& list) {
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
               WgradParams{.mainloop = {operand(problem.dy), operand(problem.x), {schedule, list.rows}},
                           .store = store_to(queue, dw, form.columns)});
}

}  // namespace tileweft::detail::grouped
