// A GEMM takes as long as the slowest of three overlapping activities (the SMs, L2 and memory), plus its start and its
// end. The constants are fitted to benchmarks/gemm_choices on an H200, over about 180 shapes, where the chosen kernel
// takes 1% longer than the best. Times are in microseconds.

#include <algorithm>
#include <cmath>

#include "gemm/dense/choice.hpp"
#include "planning/slowest.hpp"

namespace tileweft::detail::dense {
namespace {

class Estimate {
 public:
  Estimate(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu)
      : choice_(choice),
        tiling_(choice.tiling),
        gpu_(gpu),
        schedule_(schedule_of(choice, shape, gpu)),
        batches_(static_cast<double>(shape.batches)),
        rows_(static_cast<double>(choice.transposed ? shape.n : shape.m)),
        columns_(static_cast<double>(choice.transposed ? shape.m : shape.n)),
        depth_(static_cast<double>(shape.k)),
        sideways_(choice.transposed != shape.d_is_column_major),
        cluster_tiles_down_(std::ceil(rows_ / tiling_.cluster_rows())),
        cluster_tiles_across_(std::ceil(columns_ / tiling_.cluster_columns())),
        cluster_tiles_(schedule_.order.count()),
        waves_(std::ceil(cluster_tiles_ / resident_clusters(tiling_, shape, gpu))),
        share_(std::min(static_cast<double>(shape.sms) / gpu.sms(), 1.0)),
        blocks_(cluster_tiles_ * tiling_.cluster_blocks() / waves_ / share_) {}

  [[nodiscard]] double total() const {
    // Repeated reads from L2 delay the traffic from memory. They also cost power, which lowers the clock.
    const double repeated = in_l2(false);
    return start() + slowest_of({on_sms(), in_l2(true), in_memory() + 0.0341 * repeated}) + 0.04 * repeated + end();
  }

 private:
  [[nodiscard]] double load() const { return blocks_ / gpu_.sms(); }
  /// The fraction that the grid takes of the GPU's room for such clusters.
  [[nodiscard]] double fill() const {
    return std::min(blocks_ / tiling_.cluster_blocks() / gpu_.clusters.at(tiling_.cluster_blocks()), 1.0);
  }
  /// Whether the blocks fit beside those of a similar previous call, so that under PDL they start before it ends.
  [[nodiscard]] bool starts_early() const { return 2 * fill() <= 1; }

  [[nodiscard]] double start() const {
    const double late = starts_early() ? 0 : 0.165;
    return 1.50 + (choice_.in_step ? 1.07 : late) + 0.308 * (tiling_.tiles_per_cluster() - 1) +
           (choice_.kind == KernelKind::split ? 0.297 : 0);
  }

  [[nodiscard]] double on_sms() const {
    const double steps =
        (waves_ - (schedule_.halved_tiles > 0 ? 0.35 : 0)) * ceil_div(schedule_.k_steps, tiling_.splits);
    return steps * step() + (waves_ - 1) * between_tiles();
  }

  [[nodiscard]] double step() const {
    const double groups = static_cast<double>(tiling_.rows) / Hopper::short_rows;
    // The clock falls as more SMs work.
    const double multiply = 0.00156 * groups * tiling_.columns * (1 + 0.0802 * load());
    // Each warpgroup reads all of b from shared memory.
    const double read = 0.000566 * groups * (Hopper::short_rows + tiling_.columns);
    const double lines =
        lines_of(rows_, tiling_.rows, tiling_.down) + lines_of(columns_, tiling_.columns, tiling_.across);
    const double receive = 0.000752 * lines * (1 + 0.669 * load());
    // One warp issues the loads of a step, which takes longer than the narrowest tiles take to multiply.
    const double ask = tiling_.tiles_per_cluster() > 1 ? 0.139 : 0.148;
    return std::max(multiply, slowest_of({read, receive, ask}));
  }

  /// The cost, in lines, of a block's part of an operand, if a cluster tile is `tiles` tiles long. TMA is slow to
  /// zero-fill rows past the edge, but is not asked for them if the operand is a single tile.
  [[nodiscard]] double lines_of(double extent, int side, int tiles) const {
    if (extent <= side && side < wide_cluster_side) return extent;
    const double cluster_tiles = std::ceil(extent / (side * tiles));
    // The same clusters meet the edge in every wave if the grid's clusters are a multiple of `cluster_tiles`.
    const double period =
        schedule_.clusters % static_cast<int>(cluster_tiles) == 0 ? 1 : std::min(waves_, cluster_tiles);
    const double missing = (cluster_tiles * side * tiles - extent) / period / tiling_.tiles_per_cluster();
    return side + (cluster_tiles > 8 ? 0.593 : 4.3) * std::max(missing - 12, 0.0);
  }

  [[nodiscard]] double between_tiles() const {
    if (choice_.kind == KernelKind::ping_pong) return 0;
    return choice_.kind == KernelKind::dense ? 0.616 + 0.00229 * tiling_.columns : 4.52 + combine();
  }

  [[nodiscard]] double in_l2(bool counts_first_reads) const {
    const auto lines = [&](double extent, double cluster_tiles, int sharers, double readers) {
      return extent / cluster_tiles * (line_cost(sharers, readers) - (counts_first_reads ? 0 : 1 / readers));
    };
    const double all = lines(rows_, cluster_tiles_down_, tiling_.across, cluster_tiles_across_) +
                       lines(columns_, cluster_tiles_across_, tiling_.down, cluster_tiles_down_);
    return cluster_tiles_ * schedule_.k_steps * std::max(all, 0.0) * line_bytes / (11.9e6 * share_);
  }

  /// The cost of a line that `sharers` blocks of a cluster load together, and `readers` clusters need. Requests for one
  /// line from neighbouring SMs merge, but multicast ones queue at the line's slice of L2.
  [[nodiscard]] double line_cost(int sharers, double readers) const {
    // Over several waves, the swizzle group's width bounds how many clusters need the line at once.
    const double queued = std::log2(waves_ > 1 ? std::min(readers, 8.0) : readers);
    if (sharers > 2) return 1 + 0.0457 * queued;
    if (sharers > 1) return 1 + (tiling_.splits > 1 ? 0.0352 : 0.338) * queued;
    if (readers == 1) return 1;
    // Under a limit on SMs, few of ours are neighbours, and blocks that drift apart then miss in L2.
    if (waves_ > 1) return share_ < 1 ? 1.5 : 1.03;
    return choice_.in_step ? 0.464 : 0.957;
  }

  [[nodiscard]] double in_memory() const {
    const double bytes = 2 * batches_ * ((rows_ + columns_) * depth_ + 0.377 * rows_ * columns_);
    // SMs do not get equal shares of the bandwidth, which many short blocks even out.
    const double blocks = choice_.kind == KernelKind::split ? blocks_ * waves_ : blocks_;
    // Blocks that start late crowd into the GPCs that fall idle first.
    const double crowding = starts_early() ? 0 : 2.01 * (1 - fill()) * (1 - fill());
    return bytes / (1e-6 * gpu_.memory_bytes_per_second * share_) * (1.07 + 3.66 / blocks + crowding);
  }

  /// The time to add up the splits, and to store a column-major output.
  [[nodiscard]] double combine() const {
    const double width = tiling_.columns;
    const int accumulators = ceil_div(tiling_.rows / Hopper::warp_rows, tiling_.splits);  // Per block.
    const double adding =
        0.0139 + (0.000544 + 0.000526 * accumulators) * width * (tiling_.splits - 1) + 0.126 * tiling_.splits;
    return (tiling_.splits > 1 ? adding : 0) + (sideways_ ? 0.00386 * width : 0);
  }

  /// From the last multiplication until the output is stored.
  [[nodiscard]] double end() const {
    return combine() + 0.00288 * tiling_.columns * (choice_.kind == KernelKind::ping_pong ? 2 : 1);
  }

  const GemmChoice& choice_;
  const Tiling& tiling_;
  const GpuModel& gpu_;
  Schedule schedule_;
  double batches_;
  double rows_;
  double columns_;
  double depth_;
  bool sideways_;
  double cluster_tiles_down_;
  double cluster_tiles_across_;
  double cluster_tiles_;
  double waves_;
  /// Our fraction of the GPU's SMs. The other SMs are taken to be as busy as ours, and to use their share of L2's and
  /// memory's bandwidth.
  double share_;
  double blocks_;  ///< The average number of blocks at work on the whole GPU.
};

/// Waves of tiles, in each of which a step is bound by its loads or its products. The constants are an H100's.
double portable_microseconds(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu) {
  const Schedule schedule = schedule_of(choice, shape, gpu);
  const double step = 0.25 + 0.004 * choice.tiling.columns;
  return ceil_div(schedule.items(), schedule.clusters) * (2 + schedule.k_steps) * step;
}

}  // namespace

double estimate_microseconds(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu) {
  if (!gpu.capabilities().has_wgmma) return portable_microseconds(choice, shape, gpu);
  return Estimate(choice, shape, gpu).total();
}

}  // namespace tileweft::detail::dense
