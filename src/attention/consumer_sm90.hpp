#pragma once

#include "attention/buffers.hpp"
#include "attention/sink.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

namespace tileweft::detail {

/// A warp that computes 16 rows of each of its block's tiles.
///
/// It sees one stream of blocks of keys. Each step multiplies a block's keys and the last block's values, even if those
/// were another tile's, and starts weighing the scores while the values are under way. The warpgroups fall out of step
/// by themselves, so one weighs while the tensor cores serve another. Making them take turns costs 1%.
///
///     tensor cores   | A's keys | A's values | B's keys | B's values | A's keys |
///     warpgroup A               |   weighs, rescales, rounds        |
///     warpgroup B      ... rescales, rounds |           |   weighs, ...
template <AttentionForm Form, Half Type>
class AttentionConsumer {
 public:
  using Buffers = AttentionBuffers<Form>;

  TILEWEFT_DEVICE AttentionConsumer(const AttentionParams& params, Buffers& shared, int warp)
      : params_(params),
        shared_(shared),
        group_(warp / warps_per_warpgroup),
        first_row_(warp * Hopper::warp_rows),
        sink_(params, first_row_) {}

  TILEWEFT_DEVICE void run() {
    if (!begin_tile()) return;
    RowPair correction{};
    multiply_keys();
    ptx::wgmma_wait<0>();
    weigh(true, correction);
    round_weights();

    bool has_output = false;
    while (true) {
      const bool is_new_tile = blocks_left_ == 0;
      const RowTotals totals = softmax_.totals();
      if (is_new_tile && !begin_tile()) break;
      multiply_keys();
      multiply_values(has_output);
      ptx::wgmma_wait<1>();
      const bool has_moved = weigh(is_new_tile, correction);
      await_output();
      if (is_new_tile) {
        end_tile(totals);
      } else if (has_moved) {
        TILEWEFT_UNROLL
        for (int i = 0; i < Form.vo / 2; ++i) output_.sums[i] *= correction[row_of(i)];
      }
      has_output = !is_new_tile;
      round_weights();
    }

    multiply_values(has_output);
    await_output();
    end_tile(softmax_.totals());
  }

 private:
  template <int Stages>
  TILEWEFT_DEVICE static void release(Pipeline<Stages>& pipeline, Pipeline<Stages>::Cursor& cursor) {
    if (ptx::elect_one()) ptx::arrive(pipeline.empty[cursor.stage]);
    ptx::sync_warp();
    cursor.advance();
  }

  /// Returns false if there is none left.
  TILEWEFT_DEVICE bool begin_tile() {
    shared_.work_pipeline.wait_until_full(next_work_);
    ptx::sync_warp();
    const Work& work = shared_.work[next_work_.stage];
    next_work_.advance();
    // The syncs and broadcasts here let the compiler see that the whole warp takes one path. It then keeps cursors and
    // descriptors in the registers that a warp shares; otherwise it spills.
    blocks_left_ = ptx::broadcast(work.blocks, 0);
    if (blocks_left_ == 0) return false;
    block_key_ = ptx::broadcast(work.keys, 0) - blocks_left_ * Form.keys;
    first_key_ = ptx::broadcast(work.first_key, 0) + first_row_;
    end_key_ = ptx::broadcast(work.end_key, 0) + first_row_;
    softmax_ = {};
    shared_.query_pipelines[group_].wait_until_full(query_);
    ptx::sync_warp();
    query_buffer_ = ptx::broadcast(query_.stage * Form.groups + group_, 0);
    if constexpr (Form.holds_queries()) take_queries();
    return true;
  }

  TILEWEFT_DEVICE void take_queries() {
    const unsigned lane = ptx::opaque(ptx::lane_index()) & (warp_size - 1);
    TILEWEFT_UNROLL
    for (int slice = 0; slice < Form.qk / 16; ++slice) {
      queries_[slice] = ptx::load_matrices(
          shared_.queries[query_buffer_].vector(first_row_ % AttentionForm::group_rows, slice, {lane % 16, lane / 16}));
      ptx::pin(queries_[slice]);
    }
    ptx::fence_shared_for_tma();
    ptx::sync_warp();
    release(shared_.query_pipelines[group_], query_);
  }

  TILEWEFT_DEVICE void end_tile(const RowTotals& totals) {
    sink_.write(output_, totals, shared_.work[ending_work_.stage]);
    ptx::sync_warp();
    release(shared_.work_pipeline, ending_work_);
  }

  TILEWEFT_DEVICE void multiply_keys() {
    shared_.key_pipeline.wait_until_full(key_);
    const auto& keys = shared_.keys[key_.stage];
    ptx::wgmma_fence();
    TILEWEFT_UNROLL
    for (int slice = 0; slice < Form.qk / 16; ++slice) {
      if constexpr (Form.holds_queries()) {
        ptx::wgmma<Form.keys, Type, Major::k>(scores_, queries_[slice], keys.columns(slice), slice > 0);
      } else {
        ptx::wgmma<Form.keys, Type, Major::k, Major::k>(scores_, shared_.queries[query_buffer_].columns(slice),
                                                        keys.columns(slice), slice > 0);
      }
    }
    ptx::wgmma_commit();
  }

  TILEWEFT_DEVICE void multiply_values(bool accumulate) {
    shared_.value_pipeline.wait_until_full(value_);
    ptx::pin(output_.sums);
    ptx::wgmma_fence();
    TILEWEFT_UNROLL
    for (int slice = 0; slice < Form.keys / 16; ++slice) {
      ptx::wgmma<Form.vo, Type, Major::mn>(output_.sums, weights_[slice], shared_.values[value_.stage].rows(slice),
                                           accumulate || slice > 0);
    }
    ptx::wgmma_commit();
  }

  /// Once the scores have been waited for. Returns whether the output needs the `correction`.
  TILEWEFT_DEVICE bool weigh(bool is_first, RowPair& correction) {
    ptx::pin(scores_);
    release(shared_.key_pipeline, key_);
    if (--blocks_left_ == 0 && !Form.holds_queries()) release(shared_.query_pipelines[group_], query_);
    prepare_scores(scores_, params_.setting.scores);
    mask_scores(scores_, -block_key_, first_key_ - block_key_, end_key_ - block_key_);
    block_key_ += Form.keys;
    const bool has_moved = softmax_.weigh(scores_, params_.setting.scores.factor, is_first, correction);
    ptx::pin(scores_);
    return has_moved;
  }

  TILEWEFT_DEVICE void await_output() {
    ptx::wgmma_wait<0>();
    ptx::pin(output_.sums);
    release(shared_.value_pipeline, value_);
  }

  TILEWEFT_DEVICE void round_weights() {
    TILEWEFT_UNROLL
    for (int slice = 0; slice < Form.keys / 16; ++slice) {
      TILEWEFT_UNROLL
      for (int i = 0; i < 4; ++i)
        weights_[slice][i] = ptx::pack<Type>(scores_[8 * slice + 2 * i], scores_[8 * slice + 2 * i + 1]);
      ptx::pin(weights_[slice]);
    }
  }

  const AttentionParams& params_;
  Buffers& shared_;
  int group_;
  int first_row_;
  AttentionSink<Form> sink_;

  Buffers::WorkCursor next_work_;
  Buffers::WorkCursor ending_work_;
  Buffers::QueryCursor query_;
  Buffers::BlockCursor key_;
  Buffers::BlockCursor value_;

  int query_buffer_ = 0;
  int blocks_left_ = 0;
  int block_key_ = 0;  ///< The next block's first, counted as `Work` counts.
  int first_key_ = 0;  ///< That this warp's first row sees.
  int end_key_ = 0;
  Softmax softmax_;

  // Each is written before it is read.
  std::array<Fragment, Form.holds_queries() ? Form.qk / 16 : 0> queries_;
  std::array<float, Form.keys / 2> scores_;
  std::array<Fragment, Form.keys / 16> weights_;
  Slab<Form.vo> output_;
};

}  // namespace tileweft::detail
