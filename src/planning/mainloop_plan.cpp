#include "planning/mainloop_plan.hpp"

#include <algorithm>
#include <cmath>

namespace tileweft::detail {
namespace {

OperandPlan plan_operand(const Matrix& operand, WorkspaceLayout& workspace, bool only_k_major) {
  const Major major = major_of(operand);
  if (!needs_staging(operand) && (major == Major::k || !only_k_major))
    return {.major = major, .staged_at = std::nullopt};
  return {.major = Major::k, .staged_at = workspace.reserve(padded_bytes(staged_layout(operand)))};
}

bool is_loadable_transposed(const Matrix& operand) {
  return size_of(operand.dtype) == 2 && is_loadable(operand.transposed());
}

}  // namespace

std::int64_t cluster_tile_count(std::int64_t batches, std::int64_t rows, std::int64_t columns) {
  return batches * ceil_div(rows, wide_cluster_side) * ceil_div(columns, wide_cluster_side);
}

bool is_loadable(const Matrix& matrix) {
  const std::int64_t stride_limit = (std::int64_t{1} << 40) / size_of(matrix.dtype);
  return matrix.has_aligned_rows() &&
         (matrix.rows == 1 || (matrix.row_stride >= matrix.columns && matrix.row_stride < stride_limit)) &&
         matrix.batch_stride >= 0 && matrix.batch_stride < stride_limit;
}

bool needs_staging(const Matrix& operand) {
  return !operand.empty() && !is_loadable(operand) && !is_loadable_transposed(operand);
}

Matrix staged_layout(const Matrix& operand) {
  return padded_matrix(operand.dtype, operand.batch_stride == 0 ? 1 : operand.batches, operand.rows, operand.columns);
}

Major major_of(const Matrix& operand) {
  return operand.empty() || is_loadable(operand) || !is_loadable_transposed(operand) ? Major::k : Major::mn;
}

int wide_clusters(int sms) { return std::max(sms / wide_tiling.cluster_blocks(), 1); }

SwizzleGroups single_wave_swizzle_groups(const Tiling& tiling) {
  return {.of_rows = tiling.across == tiling.down ? tiling.columns <= tiling.rows : tiling.across < tiling.down,
          .width = 1};
}

Schedule plan_schedule(const Tiling& tiling, std::int64_t batches, std::int64_t rows, std::int64_t columns,
                       std::int64_t depth, SwizzleGroups swizzle_groups, int clusters) {
  const TileOrder::Axis down{.cluster_tiles = static_cast<int>(ceil_div(rows, tiling.cluster_rows()))};
  const TileOrder::Axis across{.cluster_tiles = static_cast<int>(ceil_div(columns, tiling.cluster_columns()))};
  const TileOrder::Axis& swizzle_group_axis = swizzle_groups.of_rows ? down : across;
  // The cluster tiles that run together load the least when they cover a square.
  const double aspect = static_cast<double>(tiling.cluster_columns()) / tiling.cluster_rows();
  const auto square_side =
      static_cast<int>(std::lround(std::sqrt(clusters * (swizzle_groups.of_rows ? aspect : 1 / aspect))));
  const TileOrder order{
      .batches = static_cast<int>(batches),
      .banded = swizzle_group_axis,
      .along = swizzle_groups.of_rows ? across : down,
      .bands_of_rows = swizzle_groups.of_rows,
      .swizzle_width = Divisor(std::min(swizzle_groups.width.value_or(square_side), swizzle_group_axis.cluster_tiles))};
  const int last_wave = order.count() % clusters;
  return {.tiling = tiling,
          .order = order,
          .k_steps = static_cast<int>(ceil_div(depth, Hopper::depth)),
          .halved_tiles = tiling == wide_tiling && 2 * last_wave <= clusters ? last_wave : 0,
          .clusters = clusters};
}

MainloopPlan plan_mainloop(const Matrix& a, const Matrix& b, const Schedule& schedule, WorkspaceLayout& workspace,
                           bool only_k_major) {
  return {.type = a.dtype,
          .a = plan_operand(a, workspace, only_k_major),
          .b = plan_operand(b, workspace, only_k_major),
          .schedule = schedule};
}

}  // namespace tileweft::detail
