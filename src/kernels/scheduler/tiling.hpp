#pragma once

#include "runtime/arithmetic.hpp"
#include "runtime/driver/tier.hpp"
#include "tileweft/detail/hardware_types.hpp"

namespace tileweft::detail {

/// The sizes that all GEMM kernels share. They suit Hopper's instructions, and the portable tier keeps them.
struct Hopper {
  static constexpr int rows = 128;
  static constexpr int short_rows = 64;  ///< Rows of the tiles that one warpgroup computes alone.
  static constexpr int tall_rows = 192;  ///< Rows of the tiles that three warpgroups share.
  static constexpr int depth = 64;       ///< The depth of a K step, in 16-bit elements: one 128-byte line.
  static constexpr int warp_rows = 16;
  static constexpr int consumer_warps = rows / warp_rows;
  static constexpr int comm_warps = warps_per_warpgroup - 1;
};

/// How a GEMM is tiled. A block computes a tile of `rows` x `columns`. A cluster computes a cluster tile of `down` x
/// `across` tiles, and may also split K `splits` ways. Its blocks are numbered down first, then across, then by split.
/// Blocks that need the same rows of an operand each load a part of them and multicast it to the others.
struct Tiling {
  int columns;
  int down = 1;
  int across = 1;
  int splits = 1;
  int rows = Hopper::rows;

  [[nodiscard]] constexpr int cluster_rows() const { return down * rows; }
  [[nodiscard]] constexpr int cluster_columns() const { return across * columns; }
  [[nodiscard]] constexpr int tiles_per_cluster() const { return down * across; }
  [[nodiscard]] constexpr int cluster_blocks() const { return tiles_per_cluster() * splits; }

  friend bool operator==(const Tiling&, const Tiling&) = default;
};

/// With split-K, each of a tile's accumulators (one per consumer warp) is owned by one block, which receives it from
/// all other splits and adds them up. This is the most accumulators that a block receives.
constexpr int accumulators_received(int rows, int splits) {
  return ceil_div(rows / Hopper::warp_rows, splits) * (splits - 1);
}

/// How many accumulators a block has room to receive. The room comes out of its pipeline stages, so a wide tile does
/// not allow every number of splits.
constexpr int accumulators_receivable(int rows, int columns) {
  const int in_40_kib = (40 << 10) / (Hopper::warp_rows * columns * 4);
  if (rows * columns > Hopper::rows * Hopper::rows) return accumulators_received(rows, 2);
  return std::min(std::max(in_40_kib, rows / Hopper::warp_rows - 1),
                  std::max(accumulators_received(rows, 7), accumulators_received(rows, 8)));
}

/// The best tiling for large GEMMs. 128 x 256 is the largest tile whose accumulators fit in registers. Clusters of two
/// keep all SMs of an H100 busy, where clusters of four would leave 12 idle.
inline constexpr Tiling wide_tiling{.columns = 256, .down = 2};
/// The side of its cluster tiles, which are square.
inline constexpr int wide_cluster_side = wide_tiling.cluster_rows();
static_assert(wide_cluster_side == wide_tiling.cluster_columns());

/// The tiling of a GEMM with communication warps. Unless those warps can give registers away, they leave the consumers
/// enough for only half the width.
constexpr Tiling fused_tiling(Tier tier) {
  return {.columns = capabilities_of(tier).moves_registers ? wide_tiling.columns : wide_tiling.columns / 2,
          .down = wide_tiling.down};
}

}  // namespace tileweft::detail
