#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/mainloop/params.hpp"
#include "runtime/memory.hpp"

// The choices that every use of the GEMM loop makes. These are pure functions of shapes, strides and alignment.

namespace tileweft::detail {

/// How the loader reaches one operand.
struct OperandPlan {
  Major major = Major::k;
  /// If the copy engine cannot read the operand where it lies: the place of a padded copy in the workspace.
  std::optional<std::size_t> staged_at;
};

struct MainloopPlan {
  DType type;
  OperandPlan a;
  OperandPlan b;
  Schedule schedule;

  [[nodiscard]] std::string kernel(std::string_view config, Tier tier) const {
    return kernel_name(config, tier, type, {schedule.tiling.columns, a.major, b.major, schedule.tiling.rows});
  }
  [[nodiscard]] Grid grid() const { return {schedule.blocks(), schedule.tiling.cluster_blocks()}; }
};

/// The most cells in one launch.
inline constexpr std::int64_t max_cluster_tiles = std::int64_t{1} << 30;

/// The cells of a result, whichever way it is turned.
std::int64_t cluster_tile_count(std::int64_t batches, std::int64_t rows, std::int64_t columns);

/// Whether the copy engine can read `matrix` along its rows.
bool is_loadable(const Matrix& matrix);

/// Whether the loop can take an operand neither way. It takes only 16-bit types MN-major.
bool needs_staging(const Matrix& operand);

/// The layout of an operand's padded copy, not yet placed.
Matrix staged_layout(const Matrix& operand);

/// How the loader will read an operand: K-major unless it can read it in place the other way.
Major major_of(const Matrix& operand);

/// K in 16-bit elements, which is how schedules and costs count it.
constexpr std::int64_t depth_of(const Matrix& operand) { return ceil_div(operand.columns * size_of(operand.dtype), 2); }

/// The clusters of `wide_tiling` that fill `sms`.
int wide_clusters(int sms);

/// The order to ask of a schedule.
struct SwizzleGroups {
  bool of_rows;
  std::optional<int> width = std::nullopt;  ///< Unset: the best for L2.
};

/// A group of SMs that asks for the same lines at once is served once, unless they are multicast. So in a single wave,
/// where any order suits L2, its clusters should share the operand that is not. An early start tends to place
/// consecutive clusters together, as a group falls idle.
SwizzleGroups single_wave_swizzle_groups(const Tiling& tiling);

/// The schedule of `batches` products of `rows` x `columns` x `depth` on a grid of `clusters`. Both axes start at 0.
Schedule plan_schedule(const Tiling& tiling, std::int64_t batches, std::int64_t rows, std::int64_t columns,
                       std::int64_t depth, SwizzleGroups swizzle_groups, int clusters);

PrefetchParams plan_prefetch(const Matrix& a, const Matrix& b, const Schedule& schedule, const GpuModel& gpu);

/// Plans a * b^T. Staged operands are added to `workspace`. With `only_k_major`, any other is staged too.
MainloopPlan plan_mainloop(const Matrix& a, const Matrix& b, const Schedule& schedule, WorkspaceLayout& workspace,
                           bool only_k_major = false);

}  // namespace tileweft::detail
