// Times are in microseconds. The constants are fitted to `wgrad_choices` on an H100, with 58 layers.

#include <algorithm>
#include <cmath>

#include "conv/choice.hpp"
#include "conv/params.hpp"
#include "kernels/slowest.hpp"

namespace tileweft::detail {
namespace {

double portable_step(const Tiling& tiling) { return 0.35 + 0.0045 * tiling.columns; }

}  // namespace

double estimate_microseconds(const WgradChoice& choice, const WgradShape& shape, const GpuModel& gpu) {
  const Tiling& tiling = choice.tiling;
  const Schedule schedule = schedule_of(choice, shape);
  const int rows = choice.swapped ? shape.weights : shape.filters;
  const int columns = choice.swapped ? shape.filters : shape.weights;
  const auto boxes = [](int side) { return static_cast<double>(ceil_div(side, box_side)); };
  const double cells_down = ceil_div(rows, tiling.cell_rows());
  const double cells_across = ceil_div(columns, tiling.cell_columns());
  const double load = static_cast<double>(schedule.blocks()) / shape.sms;  // The clock falls as more SMs work.
  // A step is bound by the tensor cores, or by the boxes that a block receives.
  const double multiply = shape.tier == Tier::sm90
                              ? 0.00113 * (1 + 0.277 * load) * tiling.columns * tiling.rows / Hopper::short_rows
                              : portable_step(tiling);
  const double received = boxes(std::min(rows, tiling.rows)) + boxes(std::min(columns, tiling.columns));
  const double receive = (0.0331 + 0.0383 * received) * (1 + 0.648 * load) * (tiling.rows < Hopper::rows ? 0.964 : 1);
  const double step = slowest_of({multiply, receive});
  const bool scatters = choice.swapped || !shape.is_plain;
  const double store =
      choice.slices > 1 ? 1.32e-5 * tiling.rows * tiling.columns : (scatters ? 0.178 : 0.00383) * tiling.columns;
  const int turns = ceil_div(schedule.items() - schedule.long_items, schedule.clusters - schedule.long_items);
  const double compute = (schedule.long_items > 0 ? 1.02 : 1) *
                         std::max(turns * (schedule.k_steps * step + 0.354 * store), schedule.long_steps * step);
  // SMs that ask for a line at once are often served once, if it is not multicast. So a pair gains most by sharing the
  // longer operand.
  const bool shares_longer = tiling.down > 1 ? columns >= rows : rows >= columns;
  const double l2 = (tiling.cell_tiles() == 1 ? 0.000348
                     : shares_longer          ? 9.49e-6
                                              : 0.000118) *
                    shape.bundles * shape.steps * (boxes(rows) * cells_across + boxes(columns) * cells_down);
  // Fewer blocks keep fewer bytes in flight, and those that need the same line each hold a place for it.
  const double readers = cells_down * cells_across * tiling.cell_tiles();
  const double memory = 1e6 * (1.07 + 0.0484 / load + 0.0519 * std::log2(readers)) *
                        static_cast<double>(shape.input_bytes) / gpu.memory_bytes_per_second;
  const auto partial_bytes = static_cast<double>(padded_bytes(partials_of(choice, shape)));
  const double sum = 0.311 + (scatters ? 2.86e-5 : 1.81e-7) * shape.filters * shape.weights + 6.11e-7 * partial_bytes +
                     0.0093 * choice.slices;
  return 0.326 + slowest_of({compute, memory, l2}) + 0.261 * l2 + store + (partial_bytes > 0 ? sum : 0);
}

}  // namespace tileweft::detail
