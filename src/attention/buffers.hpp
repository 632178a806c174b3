#pragma once

#include "attention/work.hpp"
#include "kernels/pipeline.hpp"
#include "kernels/tiles.hpp"

// An attention block's shared memory.

namespace tileweft::detail {

/// `Rows` tokens of one head, as panels of 64 columns side by side.
template <int Rows, int Columns>
struct HeadTile {
  static constexpr int panel_columns = line_bytes / 2;

  SwizzledLines<Rows * Columns / panel_columns> storage;

  /// For one thread. `row` counts from `place`, and may be negative.
  TILEWEFT_DEVICE void load(const TensorMap& map, const Place& place, int row, Mbarrier& full) {
    ptx::arrive_expecting(full, sizeof storage);
    TILEWEFT_UNROLL
    for (int column = 0; column < Columns; column += panel_columns) {
      ptx::tma_load_5d(&storage.lines[column / panel_columns * Rows], map,
                       {column, row, place.row, place.head, place.layer}, full);
    }
  }

  TILEWEFT_DEVICE static void prefetch(const TensorMap& map, const Place& place, int row) {
    TILEWEFT_UNROLL
    for (int column = 0; column < Columns; column += panel_columns)
      ptx::tma_prefetch_5d(map, {column, row, place.row, place.head, place.layer});
  }

  /// Names to `wgmma` the `slice`th 16 columns, K-major.
  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t columns(int slice) const {
    return storage.descriptor(0, slice / 4 * Rows * line_bytes + slice % 4 * 32, Rows);
  }
  /// The `slice`th 16 rows, MN-major.
  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t rows(int slice) const {
    return storage.descriptor(0, slice * 16 * line_bytes, Rows);
  }
};

template <AttentionForm Form>
struct AttentionBuffers {
  static constexpr int consumer_warps = Form.groups * warps_per_warpgroup;
  /// Enough that the scheduler, which is paced by the keys, never waits for one.
  static constexpr int work_stages = 4;

  using Queries = HeadTile<AttentionForm::group_rows, Form.qk>;
  using WorkCursor = Pipeline<work_stages>::Cursor;
  using QueryCursor = Pipeline<Form.query_stages>::Cursor;
  using BlockCursor = Pipeline<Form.stages>::Cursor;

  std::array<Queries, Form.query_stages * Form.groups> queries;  ///< Stage by stage.
  std::array<HeadTile<Form.keys, Form.qk>, Form.stages> keys;
  std::array<HeadTile<Form.keys, Form.vo>, Form.stages> values;

  std::array<Work, work_stages> work;

  std::array<Pipeline<Form.query_stages>, Form.groups> query_pipelines;
  Pipeline<Form.stages> key_pipeline;
  Pipeline<Form.stages> value_pipeline;
  Pipeline<work_stages> work_pipeline;

  /// For one thread.
  TILEWEFT_DEVICE void init() {
    TILEWEFT_UNROLL
    for (auto& pipeline : query_pipelines) pipeline.init(1, warps_per_warpgroup);
    key_pipeline.init(1, consumer_warps);
    value_pipeline.init(1, consumer_warps);
    work_pipeline.init(1, consumer_warps + 2);  // And the loaders of queries and values.
    ptx::fence_barrier_init();
  }
};

}  // namespace tileweft::detail
