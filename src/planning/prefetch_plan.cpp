#include "planning/prefetch_plan.hpp"

#include <algorithm>

#include "planning/mainloop_plan.hpp"

namespace tileweft::detail {

ClusterTile first_wave_extent(const TileOrder& order, const StreamK& stream_k, int clusters) {
  const int tiles = stream_k.tiles > 0 ? stream_k.tiles : std::min(order.count(), clusters);
  const int banded = order.swizzle_width.value() * ceil_div(tiles, order.swizzle_group_size.value());
  const int along = ceil_div(tiles, order.swizzle_width.value());
  return order.bands_of_rows ? ClusterTile{1, banded, along} : ClusterTile{1, along, banded};
}

PrefetchParams::Parts first_wave_parts(const StreamK& stream_k, int steps, int splits) {
  const bool is_cut = stream_k.tiles > 0;
  return {.count = splits * (is_cut ? stream_k.long_pieces / stream_k.tiles : 1),
          .steps = static_cast<float>(is_cut ? stream_k.piece_steps.value() : steps) / static_cast<float>(splits)};
}

PrefetchParams::Rows rows_to_prefetch(const Matrix& operand, std::int64_t rows) {
  if (!is_loadable(operand)) return {};
  return {operand.data, operand.row_stride * size_of(operand.dtype), static_cast<int>(std::min(operand.rows, rows))};
}

PrefetchParams plan_prefetch(const Matrix& a, const Matrix& b, const Schedule& schedule, const GpuModel& gpu) {
  const Tiling& tiling = schedule.tiling;
  if (schedule.order.batches > 1) return {};
  const ClusterTile extent = first_wave_extent(schedule.order, schedule.stream_k, gpu.sms() / tiling.cluster_blocks());
  PrefetchParams prefetch{.a = rows_to_prefetch(a, std::int64_t{extent.row} * tiling.cluster_rows()),
                          .b = rows_to_prefetch(b, std::int64_t{extent.column} * tiling.cluster_columns()),
                          .parts = first_wave_parts(schedule.stream_k, schedule.k_steps, tiling.splits),
                          .blocks = std::min(schedule.blocks(), gpu.sms())};
  prefetch.set_lines(gpu.memory_bytes_per_second, a.columns * size_of(a.dtype), prefetched_lines);
  return prefetch;
}

}  // namespace tileweft::detail
