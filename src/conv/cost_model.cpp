// Times are in microseconds. The constants are fitted to `wgrad_choices` on an H100, with 58 layers.

#include <algorithm>
#include <cmath>

#include "conv/choice.hpp"
#include "conv/params.hpp"

namespace tileweft::detail {

double estimate_microseconds(const WgradChoice& choice, const WgradShape& shape, const GpuModel& gpu) {
  const Tiling& tiling = choice.tiling;
  const Schedule schedule = schedule_of(choice, shape);
  const int rows = choice.swapped ? shape.weights : shape.filters;
  const int columns = choice.swapped ? shape.filters : shape.weights;
  const auto boxes = [](int side) { return static_cast<double>(ceil_div(side, box_side)); };
  const double cells_down = ceil_div(rows, tiling.cell_rows());
  const double cells_across = ceil_div(columns, tiling.cell_columns());
  const double a = boxes(std::min(rows, tiling.rows));
  // A step is bound by the tensor cores, or by the boxes that a block receives.
  const double step = std::max(
      shape.tier == Tier::sm90 ? 0.00865 + 0.00259 * tiling.columns * tiling.rows / Hopper::rows
                               : 0.35 + 0.0045 * tiling.columns,
      (tiling.rows < Hopper::rows ? 0.94 : 1) * (0.16 + 0.0479 * (a + boxes(std::min(columns, tiling.columns)))));
  // A pair of blocks gains most by sharing the longer operand.
  const bool shares_longer = tiling.down > 1 ? columns >= rows : rows >= columns;
  const double pair_cost = shares_longer ? 0.849 : 0.94;
  const bool scatters = choice.swapped || !shape.is_plain;
  const double store = (scatters && choice.slices == 1 ? 0.394 : 1.36e-05) * tiling.columns;
  const int turns = ceil_div(schedule.items() - schedule.long_items, schedule.clusters - schedule.long_items);
  const double compute = (tiling.cell_tiles() > 1 ? pair_cost : 1) * (schedule.long_items > 0 ? 1.04 : 1) *
                         std::max(turns * (schedule.k_steps * step + store), schedule.long_steps * step + store);
  const double l2 = 0.000655 * shape.bundles * shape.steps * (boxes(rows) * cells_across + boxes(columns) * cells_down);
  // Fewer blocks keep fewer bytes in flight.
  const double memory = 1.07e6 * (1 + 4.16e-05 * shape.sms / schedule.blocks()) *
                        static_cast<double>(shape.input_bytes) / gpu.memory_bytes_per_second;
  const auto partial_bytes = static_cast<double>(padded_bytes(partials_of(choice, shape)));
  const double sum = partial_bytes > 0 ? 0.00862 + (scatters ? 34.3 : 0) * shape.filters * shape.weights / 1e6 +
                                             0.891e-6 * partial_bytes
                                       : 0;
  // The three overlap, but not fully.
  return 1.75 + std::pow(std::pow(compute, 6) + std::pow(memory, 6) + std::pow(l2, 6), 1.0 / 6) + sum;
}

}  // namespace tileweft::detail
