#pragma once

#include "attention/common/partial.hpp"
#include "attention/decode/kernel/buffers.hpp"
#include "kernels/tile/fragments.hpp"
#include "tileweft/detail/ptx/tma.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

// The two products of a step, Q * K^T and P * V, for a consumer's tile of 16 rows. Both classes are made once the
// queries are in the warp's buffer, and both have finished reading a KV block when `multiply_values` returns.

namespace tileweft::detail::attention {

using StepScores = std::array<float, DecodeForm::step_keys / 2>;

/// The `slice`th 16 columns of the queries in a warp's buffer.
template <class WarpBuffer>
TILEWEFT_DEVICE Fragment query_fragment(WarpBuffer& buffer, int slice) {
  const unsigned lane = ptx::lane_index();
  return ptx::load_matrices(buffer.queries.vector(0, slice, {lane % 16, lane / 16}));
}

/// Warp-wide: stores a warp's output and totals as rows of a `Partial`, for the rows that exist.
template <std::size_t Count>
TILEWEFT_DEVICE void store_partials(auto& rows, const std::array<float, Count>& output, const RowTotals& totals,
                                    bool is_valid, const auto& has_row) {
  const int column = ptx::lane_index() % 4 * 2;
  TILEWEFT_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float sum = totals.row_sum(half);
    if (!has_row(warp_row(half))) continue;
    auto* pairs = reinterpret_cast<Partial::Totals*>(rows[warp_row(half)].data() + column);
    TILEWEFT_UNROLL
    for (int i = 0; i < int{Count} / 4; ++i) pairs[4 * i] = {{output[4 * i + 2 * half], output[4 * i + 2 * half + 1]}};
    pairs[Count] = {{totals.running_max[half], is_valid ? sum : float{not_a_number}}};
  }
}

/// With `mma.sync`. Each warp reads the whole KV block into its registers.
template <DecodeForm Form, Half Type>
class WarpProducts {
 public:
  using Buffers = DecodeBuffers<Form>;

  TILEWEFT_DEVICE explicit WarpProducts(Buffers::WarpBuffer& buffer) : buffer_(buffer) {}

  TILEWEFT_DEVICE StepScores multiply_keys(Buffers::KvBlock& kv_block) const {
    const unsigned lane = ptx::lane_index();
    StepScores scores{};
    TILEWEFT_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      const Fragment queries = query_fragment(buffer_, slice);
      TILEWEFT_UNROLL
      for (int key = 0; key < DecodeForm::step_keys; key += 16) {
        const Fragment keys =
            ptx::load_matrices(kv_block.keys.vector(key, slice, {lane / 16 * 8 + lane % 8, lane / 8 % 2}));
        mma_wide<Type>(&scores[key / 2], queries, keys);
      }
    }
    return scores;
  }

  TILEWEFT_DEVICE static void multiply_values(Buffers::KvBlock& kv_block, const StepScores& probabilities,
                                              std::array<float, Form.size / 2>& output) {
    const unsigned lane = ptx::lane_index();
    TILEWEFT_UNROLL
    for (int key = 0; key < DecodeForm::step_keys; key += 16) {
      const Fragment rounded = as_fragment<Type>(&probabilities[key / 2]);
      TILEWEFT_UNROLL
      for (int slice = 0; slice < slices; ++slice) {
        const Fragment values =
            ptx::load_transposed_matrices(kv_block.values.vector(key, slice, {lane % 16, lane / 16}));
        mma_wide<Type>(&output[8 * slice], rounded, values);
      }
    }
  }

 private:
  static constexpr int slices = Form.size / 16;

  Buffers::WarpBuffer& buffer_;
};

/// With `wgmma`, for a team of whole warpgroups. Four tiles then share each read of the KV block from shared memory,
/// which is what limits `WarpProducts` when it has many tiles.
template <DecodeForm Form, Half Type>
class WarpgroupProducts {
 public:
  using Buffers = DecodeBuffers<Form>;

  TILEWEFT_DEVICE explicit WarpgroupProducts(Buffers::WarpBuffer& buffer) : buffer_(buffer) {
    if constexpr (keeps_queries) load_queries(0);
  }

  TILEWEFT_DEVICE StepScores multiply_keys(Buffers::KvBlock& kv_block) {
    // The loaders do not wait for their copies, so the proxy fence that `wgmma` needs is on this side of the barrier.
    ptx::fence_shared_for_tma();
    StepScores scores;  // NOLINT(cppcoreguidelines-pro-type-member-init): the first `wgmma` writes it.
    TILEWEFT_UNROLL
    for (int first = 0; first < slices; first += held_slices) {
      if constexpr (!keeps_queries) load_queries(first);
      ptx::wgmma_fence();
      TILEWEFT_UNROLL
      for (int i = 0; i < held_slices; ++i) {
        ptx::wgmma<DecodeForm::step_keys, Type, Major::k>(scores, queries_[i], kv_block.keys.columns(first + i),
                                                          first + i > 0);
      }
      finish(scores);
    }
    return scores;
  }

  TILEWEFT_DEVICE static void multiply_values(Buffers::KvBlock& kv_block, const StepScores& probabilities,
                                              std::array<float, Form.size / 2>& output) {
    std::array rounded{as_fragment<Type>(probabilities.data()), as_fragment<Type>(&probabilities[8])};
    ptx::pin(rounded[0]);
    ptx::pin(rounded[1]);
    ptx::pin(output);
    ptx::wgmma_fence();
    TILEWEFT_UNROLL
    for (int i = 0; i < 2; ++i)
      ptx::wgmma<Form.size, Type, Major::mn>(output, rounded[i], kv_block.values.rows(i), true);
    finish(output);
  }

 private:
  static constexpr int slices = Form.size / 16;
  /// The largest heads leave too few registers for all of their queries.
  static constexpr bool keeps_queries = Form.size <= 128;
  static constexpr int held_slices = keeps_queries ? slices : 4;

  TILEWEFT_DEVICE void load_queries(int first) {
    TILEWEFT_UNROLL
    for (int i = 0; i < held_slices; ++i) queries_[i] = query_fragment(buffer_, first + i);
    TILEWEFT_UNROLL
    for (int i = 0; i < held_slices; ++i) ptx::pin(queries_[i]);
  }

  template <std::size_t Count>
  TILEWEFT_DEVICE static void finish(std::array<float, Count>& accumulator) {
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(accumulator);
  }

  Buffers::WarpBuffer& buffer_;
  std::array<Fragment, held_slices> queries_{};
};

}  // namespace tileweft::detail::attention
