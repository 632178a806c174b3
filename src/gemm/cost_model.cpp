// A GEMM takes as long as the slowest of three streams (the SMs, L2 and memory), plus its start and its end. The
// constants are fitted to benchmarks/gemm_choices on an H100 and an H200. Times are in microseconds.

#include <algorithm>
#include <cmath>

#include "gemm/choice.hpp"

namespace tileweft::detail {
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
        cells_down_(std::ceil(rows_ / tiling_.cell_rows())),
        cells_across_(std::ceil(columns_ / tiling_.cell_columns())),
        cells_(schedule_.order.count()),
        waves_(std::ceil(cells_ / resident_clusters(tiling_, shape, gpu))),
        share_(std::min(static_cast<double>(shape.sms) / gpu.sms(), 1.0)),
        blocks_(cells_ * tiling_.cluster_blocks() / waves_ / share_) {}

  [[nodiscard]] double total() const {
    // Streams that nearly tie hold each other up. Traffic to L2 also costs power, and so clock.
    const double slowest = std::pow(std::pow(on_sms(), 6) + std::pow(in_l2(), 6) + std::pow(in_memory(), 6), 1.0 / 6);
    const double start = 1.8 + (choice_.in_step ? 1.03 : 0) + (tiling_.cell_tiles() > 1 ? 0.057 : 0) +
                         (choice_.pattern == GemmPattern::split ? 0.1 : 0);
    // With no strips to keep, a split kernel has a stage or two more.
    const double deeper = choice_.pattern == GemmPattern::split && waves_ == 1
                              ? 0.000289 * ceil_div(schedule_.k_steps, tiling_.splits)
                              : 0;
    return start - deeper + slowest + 0.0699 * in_l2() + end();
  }

 private:
  [[nodiscard]] double on_sms() const {
    // The clock falls as more SMs work.
    const double load = blocks_ / gpu_.sms();
    const double multiply = 0.00195 * tiling_.columns * (1 + 0.409 * load);
    // An SM takes in 64 bytes a cycle, and the copy engine is slow to make up rows that lie past an operand's edge.
    const double missing = ((cells_down_ * tiling_.cell_rows() - rows_) / std::min(waves_, cells_down_) +
                            (cells_across_ * tiling_.cell_columns() - columns_) / std::min(waves_, cells_across_)) /
                           tiling_.cell_tiles();
    const double receive =
        0.000796 * (Hopper::rows + tiling_.columns + 13.7 * std::max(missing - 12, 0.0)) * (1 + 0.591 * load);
    const double steps =
        (waves_ - (schedule_.halved_cells > 0 ? 0.35 : 0)) * ceil_div(schedule_.k_steps, tiling_.splits);
    return steps * std::max(multiply, receive) + (waves_ - 1) * between_tiles();
  }

  [[nodiscard]] double between_tiles() const {
    if (choice_.pattern == GemmPattern::ping_pong) return 0;
    return choice_.pattern == GemmPattern::dense ? 0.00716 * tiling_.columns : 2.54 + combine();
  }

  [[nodiscard]] double in_l2() const {
    const double lines = rows_ / cells_down_ * line_cost(tiling_.across, cells_across_) +
                         columns_ / cells_across_ * line_cost(tiling_.down, cells_down_);
    return cells_ * schedule_.k_steps * lines * line_bytes / (11.9e6 * share_);
  }

  /// Of a line that `sharers` blocks of a cluster load together, and `readers` clusters need. Requests for one line
  /// from neighbouring SMs merge, but multicast ones queue at the line's slice of L2.
  [[nodiscard]] double line_cost(int sharers, double readers) const {
    // Over several waves, a panel bounds those that need it at once.
    if (sharers > 1) return 1 + 0.229 * std::log2(waves_ > 1 ? std::min(readers, 8.0) : readers);
    if (readers == 1) return 1;
    // Under a limit, our SMs are few of each other's neighbours, and blocks that drift apart then miss in L2.
    if (waves_ > 1) return share_ < 1 ? 1.5 : 0.9;
    return choice_.in_step ? 0.4 : 0.863;
  }

  [[nodiscard]] double in_memory() const {
    const double bytes = 2 * batches_ * ((rows_ + columns_) * depth_ + 0.377 * rows_ * columns_);
    // SMs do not get equal shares of the bandwidth, which many short blocks even out.
    const double blocks = choice_.pattern == GemmPattern::split ? blocks_ * waves_ : blocks_;
    return bytes / (1e-6 * gpu_.memory_bytes_per_second * share_) * (1 + 6.83 / blocks);
  }

  /// Adding up the splits, and storing sideways.
  [[nodiscard]] double combine() const {
    const double width = tiling_.columns;
    const double adding = 0.117 + (0.00837 * width + 1.57 * tiling_.splits) * width / Hopper::rows;
    return (tiling_.splits > 1 ? adding : 0) + (sideways_ ? 0.0314 * width : 0);
  }

  /// From the last multiplication until the output is stored.
  [[nodiscard]] double end() const {
    return combine() + 0.00484 * tiling_.columns * (choice_.pattern == GemmPattern::ping_pong ? 2 : 1);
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
  double cells_down_;
  double cells_across_;
  double cells_;
  double waves_;
  /// Of the GPU. Under a limit, the other SMs are taken to be as busy as ours, and to use their part of each stream.
  double share_;
  double blocks_;  ///< At work on the GPU, on average.
};

/// Waves of tiles, in each of which a step is bound by its loads or its products. The constants are an H100's.
double portable_microseconds(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu) {
  const Schedule schedule = schedule_of(choice, shape, gpu);
  const double step = 0.25 + 0.004 * choice.tiling.columns;
  return ceil_div(schedule.items(), schedule.clusters) * (2 + schedule.k_steps) * step;
}

}  // namespace

double estimate_microseconds(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu) {
  if (gpu.tier != Tier::sm90) return portable_microseconds(choice, shape, gpu);
  return Estimate(choice, shape, gpu).total();
}

}  // namespace tileweft::detail
