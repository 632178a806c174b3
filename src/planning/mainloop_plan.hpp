#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/mainloop/params.hpp"
#include "runtime/memory.hpp"

// The planning that all users of the GEMM kernel share. These are pure functions of shapes, strides and alignment.

namespace tileweft::detail {

/// How the loader reaches one operand.
struct OperandPlan {
  Major major = Major::k;
  /// If TMA cannot read the operand in place, it is *staged*: this is the workspace offset of a padded copy.
  std::optional<std::size_t> staged_at;
};

struct MainloopPlan {
  DType type;
  OperandPlan a;
  OperandPlan b;
  Schedule schedule;

  [[nodiscard]] std::string kernel(std::string_view prefix, Tier tier) const {
    return kernel_name(prefix, tier, type, {schedule.tiling.columns, a.major, b.major, schedule.tiling.rows});
  }
  [[nodiscard]] Grid grid() const { return {schedule.blocks(), schedule.tiling.cluster_blocks()}; }
};

/// The most cluster tiles in one launch.
inline constexpr std::int64_t max_cluster_tiles = std::int64_t{1} << 30;

/// The cluster tiles of a result under `wide_tiling`. They are square, so the transpose has as many.
std::int64_t cluster_tile_count(std::int64_t batches, std::int64_t rows, std::int64_t columns);

/// Whether TMA can read `matrix` along its rows.
bool is_loadable(const Matrix& matrix);

/// Whether TMA can read an operand neither K-major nor MN-major. Only 16-bit types can be MN-major.
bool needs_staging(const Matrix& operand);

/// The layout of an operand's padded copy, not yet placed.
Matrix staged_layout(const Matrix& operand);

/// How the loader will read an operand: MN-major if it can be read in place only that way, and otherwise K-major.
Major major_of(const Matrix& operand);

/// K in 16-bit elements, which is how schedules and costs count it.
constexpr std::int64_t depth_of(const Matrix& operand) { return ceil_div(operand.columns * size_of(operand.dtype), 2); }

/// The clusters of `wide_tiling` that fill `sms`.
int wide_clusters(int sms);

/// The tile order to ask of a schedule: whether a swizzle group is a band of rows or of columns, and its width.
struct SwizzleGroups {
  bool of_rows;
  std::optional<int> width = std::nullopt;  ///< Unset: the best for L2.
};

/// The tile order for a single wave, where any order suits L2. Simultaneous requests for one line from the SMs of a GPC
/// are merged, unless they are multicast. So consecutive clusters should share the operand that is not multicast: under
/// PDL they tend to land in one GPC, as that GPC falls idle.
SwizzleGroups single_wave_swizzle_groups(const Tiling& tiling);

/// The schedule of `batches` products of `rows` x `columns` x `depth` on a grid of `clusters`. Both axes start at 0.
Schedule plan_schedule(const Tiling& tiling, std::int64_t batches, std::int64_t rows, std::int64_t columns,
                       std::int64_t depth, SwizzleGroups swizzle_groups, int clusters);

/// Plans a * b^T. Staged operands are added to `workspace`. With `only_k_major`, an MN-major operand is staged too.
MainloopPlan plan_mainloop(const Matrix& a, const Matrix& b, const Schedule& schedule, WorkspaceLayout& workspace,
                           bool only_k_major = false);

}  // namespace tileweft::detail
