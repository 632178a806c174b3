#pragma once

#include "attention/common/partial.hpp"
#include "attention/decode/kernel/buffers.hpp"
#include "attention/decode/kernel/scheduler.hpp"
#include "kernels/tile/fragments.hpp"

namespace tileweft::detail::attention {

/// A consumer warp's work on one split: attention of one tile of rows over every KV block of the warp's team.
template <DecodeForm Form, Half Type>
class DecodeConsumer {
 public:
  using Buffers = DecodeBuffers<Form>;

  TILEWEFT_DEVICE DecodeConsumer(const DecodeParams& params, Buffers& shared, int warp, const KvSplit& split)
      : params_(params),
        layout_(params.layout),
        shared_(shared),
        role_(ConsumerRole::of(warp, Form.consumers, params.layout)),
        buffer_(shared.warp_buffers_for(role_.head, role_.tile, layout_)[role_.team >> layout_.head_bits]),
        split_(split),
        first_row_(split.row + role_.tile * DecodeForm::tile_rows) {}

  /// Prefetches the queries of the split's first 32 rows into L2.
  TILEWEFT_DEVICE static void prefetch_queries(const DecodeParams& params, const KvSplit& split) {
    prefetch_row<Form.size>(params.q, query(params, split.sequence, split.head, split.row + ptx::lane_index()));
    ptx::sync_warp();
  }

  /// Leaves the partial results in the warp's buffer. The split's KV blocks are numbered from `first_kv_block` on.
  TILEWEFT_DEVICE void run(unsigned first_kv_block) {
    load_queries();
    find_visible_keys();
    ptx::wait_for_copies();
    ptx::sync_warp();
    const int kv_blocks = split_.steps << layout_.head_bits;
    TILEWEFT_NO_UNROLL
    for (int kv_block = (role_.team - first_kv_block) & (role_.teams - 1); kv_block < kv_blocks;
         kv_block += role_.teams) {
      const auto place = Buffers::place_of(first_kv_block + kv_block);
      shared_.ring.wait_until_full(place);
      ptx::sync_warp();
      is_valid_ = is_valid_ && !shared_.lacks_page[place.stage];
      Scores scores = multiply_keys(shared_.kv_blocks[place.stage]);
      softmax_step(scores, (kv_block >> layout_.head_bits) * DecodeForm::step_keys);
      multiply_values(shared_.kv_blocks[place.stage], scores);
      if (ptx::elect_one()) ptx::arrive(shared_.ring.empty[place.stage]);
      ptx::sync_warp();
    }
    leave_results();
  }

 private:
  static constexpr int slices = Form.size / 16;
  using Scores = std::array<float, DecodeForm::step_keys / 2>;

  /// The address of a row's query, or null past the KV head's last row.
  TILEWEFT_DEVICE static const std::byte* query(const DecodeParams& params, int sequence, int key_head, int row) {
    const int token = params.layout.group.divide(row);
    const int head = (key_head - token) * params.layout.group.value() + row;
    return row < params.layout.rows ? params.q.row(sequence, head, token) : nullptr;
  }

  TILEWEFT_DEVICE void load_queries() {
    const int row = first_row_ + ptx::lane_index() % DecodeForm::tile_rows;
    buffer_.queries.template gather<DecodeForm::tile_rows>(
        0, params_.q, query(params_, split_.sequence, split_.head + role_.head, row));
  }

  TILEWEFT_DEVICE void find_visible_keys() {
    const AttentionSetting& setting = params_.setting;
    const Span span = params_.cache.span(split_.sequence);
    is_valid_ = span.is_valid;
    first_position_ = static_cast<int>(setting.mask.position(0, setting.queries.tokens, span));
    TILEWEFT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = layout_.group.divide(std::min(first_row_ + warp_row(half), layout_.rows - 1));
      const Range keys = setting.mask(token, setting.queries.tokens, span);
      begin_[half] = static_cast<int>(keys.begin) - split_.first_key;
      end_[half] = static_cast<int>(keys.end) - split_.first_key;
    }
  }

  /// The place of the score of this lane's row `half`, and a key that is counted in the split.
  [[nodiscard]] TILEWEFT_DEVICE ScorePlace place_of(int half, int key) const {
    const int row = first_row_ + warp_row(half);
    const int token = layout_.group.divide(row);
    const int head = (split_.head + role_.head - token) * layout_.group.value() + row;
    return ScorePlace{split_.sequence, head, 0, split_.first_key, first_position_}.moved(token, key);
  }

  TILEWEFT_DEVICE Scores multiply_keys(Buffers::KvBlock& kv_block) const {
    const unsigned lane = ptx::lane_index();
    Scores scores{};
    TILEWEFT_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      const Fragment queries = ptx::load_matrices(buffer_.queries.vector(0, slice, {lane % 16, lane / 16}));
      TILEWEFT_UNROLL
      for (int key = 0; key < DecodeForm::step_keys; key += 16) {
        const Fragment keys =
            ptx::load_matrices(kv_block.keys.vector(key, slice, {lane / 16 * 8 + lane % 8, lane / 8 % 2}));
        mma_wide<Type>(&scores[key / 2], queries, keys);
      }
    }
    return scores;
  }

  /// Changes, masks and exponentiates the scores, and rescales the output. `first` is the step's first key, counted in
  /// the split.
  TILEWEFT_DEVICE void softmax_step(Scores& scores, int first) {
    params_.setting.scores(scores, [&](int i) { return place_of(row_of(i), key_of(i, first)); });
    if (first < begin_[1] || first + DecodeForm::step_keys > end_[0]) {
      TILEWEFT_UNROLL
      for (int i = 0; i < int{std::tuple_size_v<Scores>}; ++i) {
        const int key = key_of(i, first);
        if (key < begin_[row_of(i)] || key >= end_[row_of(i)]) scores[i] = -infinity;
      }
    }
    ptx::sync_warp();
    RowPair rescale{};
    if (!softmax_.exponentiate(scores, params_.setting.scores.factor, false, rescale)) return;
    TILEWEFT_UNROLL
    for (int i = 0; i < Form.size / 2; ++i) output_[i] *= rescale[row_of(i)];
  }

  TILEWEFT_DEVICE void multiply_values(Buffers::KvBlock& kv_block, const Scores& probabilities) {
    const unsigned lane = ptx::lane_index();
    TILEWEFT_UNROLL
    for (int key = 0; key < DecodeForm::step_keys; key += 16) {
      const Fragment rounded = as_fragment<Type>(&probabilities[key / 2]);
      TILEWEFT_UNROLL
      for (int slice = 0; slice < slices; ++slice) {
        const Fragment values =
            ptx::load_transposed_matrices(kv_block.values.vector(key, slice, {lane % 16, lane / 16}));
        mma_wide<Type>(&output_[8 * slice], rounded, values);
      }
    }
  }

  TILEWEFT_DEVICE void leave_results() {
    const int column = ptx::lane_index() % 4 * 2;
    TILEWEFT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = softmax_.totals().row_sum(half);
      if (first_row_ + warp_row(half) >= layout_.rows) continue;
      auto* pairs = reinterpret_cast<Partial::Totals*>(buffer_.partials[warp_row(half)].data() + column);
      TILEWEFT_UNROLL
      for (int i = 0; i < Form.size / 8; ++i)
        pairs[4 * i] = {{output_[4 * i + 2 * half], output_[4 * i + 2 * half + 1]}};
      pairs[Form.size / 2] = {{softmax_.totals().running_max[half], is_valid_ ? sum : float{not_a_number}}};
    }
  }

  const DecodeParams& params_;
  const DecodeLayout& layout_;
  Buffers& shared_;
  ConsumerRole role_;
  Buffers::WarpBuffer& buffer_;
  const KvSplit& split_;
  int first_row_;
  bool is_valid_ = true;
  int first_position_ = 0;  ///< The position of the sequence's first query.

  /// The keys that each of this lane's two rows sees, counted from the split's first.
  std::array<int, 2> begin_{};
  std::array<int, 2> end_{};
  OnlineSoftmax softmax_;
  std::array<float, Form.size / 2> output_{};
};

}  // namespace tileweft::detail::attention
