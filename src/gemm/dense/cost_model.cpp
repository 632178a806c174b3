// A GEMM takes as long as the slowest of three overlapping activities (the SMs, L2 and memory), plus its start and its
// end. The constants are fitted to benchmarks/gemm_choices on an H200, over about 200 shapes, where the chosen kernel
// takes 1% longer than the best. Times are in microseconds.

#include <algorithm>
#include <cmath>

#include "gemm/dense/choice.hpp"
#include "planning/placement.hpp"
#include "planning/slowest.hpp"

namespace tileweft::detail::dense {
namespace {

constexpr int latency_bytes = 4 << 20;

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
        steps_(steps_of_a_block()),
        blocks_(cluster_tiles_ * tiling_.cluster_blocks() / share_ /
                (schedule_.stream_k.tiles > 0 ? steps_ / schedule_.k_steps : waves_)) {}

  [[nodiscard]] double total() const {
    // Repeated reads from L2 delay the traffic from memory. They also cost power, which lowers the clock.
    const double repeated = in_l2(false);
    return start() + slowest_of({on_sms(), in_l2(true), in_memory() + 0.00966 * repeated}) + 0.0251 * repeated + end();
  }

 private:
  [[nodiscard]] double load() const { return blocks_ / gpu_.sms(); }
  /// The fraction that the grid takes of the GPU's room for such clusters.
  [[nodiscard]] double fill() const {
    return std::min(blocks_ / tiling_.cluster_blocks() / gpu_.clusters.at(tiling_.cluster_blocks()), 1.0);
  }

  [[nodiscard]] double start() const {
    return 2.26 + (choice_.in_step ? lost_overlap_microseconds : 0) + 0.184 * (tiling_.tiles_per_cluster() - 1) +
           (choice_.kind == KernelKind::split ? 0.186 : 0) + (choice_.kind == KernelKind::stream_k ? 0.626 : 0);
  }

  /// The K steps of the busiest block.
  [[nodiscard]] double steps_of_a_block() const {
    if (schedule_.stream_k.tiles > 0) return (waves_ - 1) * schedule_.k_steps + schedule_.stream_k.piece_steps.value();
    return (waves_ - (schedule_.halved_tiles > 0 ? 0.312 : 0)) * ceil_div(schedule_.k_steps, tiling_.splits);
  }

  /// The tiles' worth of K that the grid takes at once. It is above 1 if K is divided, and below 1 over several waves.
  [[nodiscard]] double parallel_parts() const { return steps_ > 0 ? schedule_.k_steps / steps_ : 1; }

  [[nodiscard]] double on_sms() const { return steps_ * step() + (waves_ - 1) * between_tiles(); }

  [[nodiscard]] double step() const {
    const double groups = static_cast<double>(tiling_.rows) / Hopper::short_rows;
    // The clock falls as more SMs work.
    const double multiply = (0.0289 + 0.000960 * groups * tiling_.columns) * (1 + 0.250 * load());
    // Each warpgroup reads all of b from shared memory.
    const double read = 0.000721 * groups * (Hopper::short_rows + tiling_.columns);
    const double lines =
        lines_of(rows_, tiling_.rows, tiling_.down) + lines_of(columns_, tiling_.columns, tiling_.across);
    const double receive = 0.000490 * lines * (1 + (choice_.in_step ? 1.16 : 1.40) * load());
    // One warp issues the loads of a step, which takes longer than the narrowest tiles take to multiply.
    const double ask = tiling_.tiles_per_cluster() > 1 ? 0.107 : 0.121;
    return std::max(multiply, slowest_of({read, receive, ask})) *
           (tiling_.tiles_per_cluster() > 1 && tiling_.splits > 1 ? 1.06 : 1);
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
    return side + (cluster_tiles > 8 ? 0.556 : 3.48) * std::max(missing - 12, 0.0);
  }

  [[nodiscard]] double between_tiles() const {
    if (choice_.kind == KernelKind::ping_pong) return 0.135;
    if (choice_.kind == KernelKind::stream_k) return 0.186 + (sideways_ ? 0.00926 : 0.00603) * tiling_.columns;
    return choice_.kind == KernelKind::dense ? 0.396 + 0.00102 * tiling_.columns : 5.46 + combine();
  }

  [[nodiscard]] double in_l2(bool counts_first_reads) const {
    const auto lines = [&](double extent, double cluster_tiles, int sharers, double readers, bool is_in_gpc) {
      return extent / cluster_tiles * (line_cost(sharers, readers, is_in_gpc) - (counts_first_reads ? 0 : 1 / readers));
    };
    const bool of_rows = schedule_.order.bands_of_rows;
    const double all = lines(rows_, cluster_tiles_down_, tiling_.across, cluster_tiles_across_, of_rows) +
                       lines(columns_, cluster_tiles_across_, tiling_.down, cluster_tiles_down_, !of_rows);
    return cluster_tiles_ * schedule_.k_steps * std::max(all, 0.0) * line_bytes / (11.9e6 * share_);
  }

  /// The cost of a line that `sharers` blocks of a cluster load together, and `readers` clusters need. Requests for one
  /// line from neighbouring SMs merge, but multicast ones queue at the line's slice of L2. `is_in_gpc` if consecutive
  /// clusters need the line, which then share a GPC if they start in step.
  [[nodiscard]] double line_cost(int sharers, double readers, bool is_in_gpc) const {
    // Over several waves, the swizzle group's width bounds how many clusters need the line at once.
    const double queued = std::log2(waves_ > 1 ? std::min(readers, 8.0) : readers);
    if (sharers > 2) return 1 + 0.116 * queued;
    if (sharers > 1) return 1 + (tiling_.splits > 1 ? 0.126 : 0.153) * queued;
    if (readers == 1) return 1;
    // Under a limit on SMs, few of ours are neighbours, and blocks that drift apart then miss in L2.
    if (waves_ > 1) return share_ < 1 ? 1.5 : 1.16;
    if (choice_.in_step && is_in_gpc) return tiling_.splits > 1 ? 0.626 : 0.0530;
    return (tiling_.splits > 1 ? 2.07 : 1.98) * std::pow(readers, choice_.in_step ? -0.288 : -0.329);
  }

  [[nodiscard]] int stages() const { return (190 << 10) / line_bytes / (tiling_.rows + tiling_.columns); }

  /// The distinct bytes that all pipelines hold. Memory runs at its full rate only if they are several `latency_bytes`.
  [[nodiscard]] double bytes_in_flight() const {
    return stages() * line_bytes * batches_ * (rows_ + columns_) * parallel_parts();
  }

  [[nodiscard]] double in_memory() const {
    const double bytes = 2 * batches_ * ((rows_ + columns_) * depth_ + 0.666 * rows_ * columns_);
    // SMs do not get equal shares of the bandwidth, which many short blocks even out.
    const double blocks = choice_.kind == KernelKind::split ? blocks_ * waves_ : blocks_;
    // With few stages, only a short run of each row is in flight, which uses DRAM's pages badly.
    const double short_runs = stages() <= 4 && waves_ == 1 ? 0.0875 : 0;
    // Clusters that leave much of the GPU empty crowd into some of its GPCs.
    const double crowding = (tiling_.cluster_blocks() > 1 ? 0.525 : 0.965) * (1 - fill()) * (1 - fill());
    // With multicast, a block can load only as soon as its neighbours have room too.
    const double coupling = tiling_.tiles_per_cluster() > 1 ? 0.0318 : 0;
    return bytes / (1e-6 * gpu_.memory_bytes_per_second * share_) *
           (1.06 + 0.260 / blocks + crowding + coupling + short_runs +
            0.148 * std::min(std::pow(latency_bytes / bytes_in_flight(), 2), 8.0));
  }

  /// The time to add up the splits.
  [[nodiscard]] double combine() const {
    const double width = tiling_.columns;
    const int accumulators = ceil_div(tiling_.rows / Hopper::warp_rows, tiling_.splits);  // Per block.
    const double adding = (0.00151 + 0.00113 * accumulators) * width * (tiling_.splits - 1) + 0.0207 * tiling_.splits;
    return tiling_.splits > 1 ? adding : 0;
  }

  /// The time to add up stream-K's pieces. Beside a short piece, a long one only has to read.
  [[nodiscard]] double fix_up() const {
    const StreamK& stream_k = schedule_.stream_k;
    if (stream_k.tiles == 0) return 0;
    const double tile = tiling_.rows * tiling_.columns / double{1 << 10};
    if (!stream_k.needs_fix_up()) return 2.31 + (choice_.cut.has_short_piece ? 0.203 : 0.0944) * tile;
    return 1.60 + tile * (0.0110 + 0.00117 * stream_k.all_pieces() * tiling_.tiles_per_cluster() +
                          0.00157 * stream_k.tiles * tiling_.tiles_per_cluster());
  }

  /// From the last multiplication until the output is stored.
  [[nodiscard]] double end() const {
    if (choice_.kind == KernelKind::ping_pong) return 0.00430 * tiling_.columns;
    if (choice_.kind == KernelKind::split)
      return combine() + 0.00432 * tiling_.columns * tiling_.rows / Hopper::short_rows;
    return fix_up() + 0.00330 * tiling_.columns;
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
  double steps_;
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
