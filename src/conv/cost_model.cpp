// Times are in microseconds. The constants are fitted to `wgrad_choices` on an H200, with 55 layers.

#include <algorithm>
#include <cmath>

#include "conv/choice.hpp"
#include "conv/params.hpp"
#include "planning/placement.hpp"
#include "planning/slowest.hpp"

namespace tileweft::detail::conv {

double estimate_microseconds(const WgradChoice& choice, const WgradShape& shape, const GpuModel& gpu) {
  const Tiling& tiling = choice.tiling;
  const Schedule schedule = schedule_of(choice, shape);
  const int rows = choice.swapped ? shape.weights : shape.filters;
  const int columns = choice.swapped ? shape.filters : shape.weights;
  const auto boxes = [](int side) { return static_cast<double>(ceil_div(side, box_side)); };
  const double cluster_tiles_down = ceil_div(rows, tiling.cluster_rows());
  const double cluster_tiles_across = ceil_div(columns, tiling.cluster_columns());
  const double load = static_cast<double>(schedule.blocks()) / shape.sms;  // The clock falls as more SMs work.
  // A step is bound by the tensor cores, or by the boxes that a block receives.
  const double multiply = capabilities_of(shape.tier).has_wgmma
                              ? 0.00113 * (1 + 0.0340 * load) * tiling.columns * tiling.rows / Hopper::short_rows
                              : 0.35 + 0.0045 * tiling.columns;
  const double received = boxes(std::min(rows, tiling.rows)) + boxes(std::min(columns, tiling.columns));
  const double receive = (0.0327 + 0.0434 * received) * (1 + (choice.in_step ? 0.150 : 0.405) * load) *
                         (tiling.rows < Hopper::rows ? 0.993 : 1);
  const double step = slowest_of({multiply, receive});
  const bool scatters = choice.swapped || !shape.is_plain;
  const double store =
      choice.slices > 1 ? 3.11e-5 * tiling.rows * tiling.columns : (scatters ? 0.265 : 0.00191) * tiling.columns;
  const int turns = ceil_div(schedule.items() - schedule.long_items, schedule.clusters - schedule.long_items);
  const double compute = std::max(turns * (schedule.k_steps * step + 1.54 * store), schedule.long_steps * step);
  // Simultaneous requests for one line from several SMs are often merged, unless they are multicast. Blocks that start
  // in step are neighbours, and merge the most.
  const auto requests = [&](int side, double readers, int sharers) {
    if (sharers > 1) return boxes(side) * 0.000596 * readers;
    return boxes(side) * 0.00109 * std::pow(readers, choice.in_step ? 0.224 : 0.715);
  };
  const double l2 =
      shape.bundles *
      (requests(rows, cluster_tiles_across, tiling.across) + requests(columns, cluster_tiles_down, tiling.down)) *
      shape.steps;
  // Fewer blocks keep fewer bytes in flight, and blocks that need the same line each spend a request on it.
  const double readers = cluster_tiles_down * cluster_tiles_across * tiling.tiles_per_cluster();
  const double memory = 1e6 * (0.987 + 0.0330 / load + (choice.in_step ? 0.00340 : 0.0497) * std::log2(readers)) *
                        static_cast<double>(shape.input_bytes) / gpu.memory_bytes_per_second;
  const auto partial_bytes = static_cast<double>(padded_bytes(partials_of(choice, shape)));
  const double sum = 0.0707 + (scatters ? 6.01e-6 : 4.30e-8) * shape.filters * shape.weights + 4.05e-7 * partial_bytes +
                     0.00883 * choice.slices;
  return 2.97 + (choice.in_step ? lost_overlap_microseconds : 0) + slowest_of({compute, memory, l2}) + 0.0660 * l2 +
         store + (partial_bytes > 0 ? sum : 0);
}

}  // namespace tileweft::detail::conv
