#pragma once

#include "attention/common/softmax.hpp"
#include "attention/forward/params.hpp"
#include "attention/kv_cache/pages.hpp"
#include "kernels/tile/scan.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::attention {

/// One tile of queries, and the keys that any of them sees.
///
/// Tiles are counted back from a sequence's end, and KV blocks back from the last key that the tile sees. So the
/// partial tile and the partial KV block come first, where TMA pads them with zeros, and a causal diagonal runs from
/// corner to corner:
///
///     0 0 # # | # # # # | # . . .
///     0 0 # # | # # # # | # # . .      a tile of 4 rows that sees 10 keys, in blocks of 4
///     0 0 # # | # # # # | # # # .
///     0 0 # # | # # # # | # # # #
struct QueryTile {
  int blocks;  ///< KV blocks. 0 means that no work is left, so a tile that sees no key has one block of zeros.
  int keys;
  /// Row r of the tile sees the keys from `first_key` + r up to `end_key` + r.
  int first_key;
  int end_key;
  int row;  ///< The tile's first row within its sequence. It may be negative.
  int head;
  int start;      ///< The sequence's first query token within its layer.
  bool is_valid;  ///< If false, the tile's output is NaN.
  Place query_place;
  Place key_place;  ///< The first key that the tile sees. The other key numbers count from here.
};

/// The place of a tile's first score. Unless some kind of score change reads places, it stores nothing, and so costs
/// the kernels nothing.
template <bool IsStored = scores_have_places>
struct TileCorner {
  ScorePlace corner;

  static constexpr TileCorner at(const ScorePlace& corner) { return {corner}; }

  /// Maps the index of a lane's score to its place, for the warp's rows from `row` and the KV block at `key`.
  [[nodiscard]] TILEWEFT_DEVICE auto places(int row, int key) const {
    // Otherwise every score's offset would be kept in a register for the whole mainloop.
    const int lane = ptx::opaque(ptx::thread_index()) & (warp_size - 1);
    return [=, this](int score) { return corner.moved(row + warp_row(row_of(score), lane), key_of(score, key, lane)); };
  }
};

template <>
struct TileCorner<false> {
  static constexpr TileCorner at(const ScorePlace& /*corner*/) { return {}; }
  [[nodiscard]] TILEWEFT_DEVICE static auto places(int /*row*/, int /*key*/) {
    return [](int /*score*/) { return ScorePlace{}; };
  }
};

/// What the scheduler hands to the other warps.
struct Work : QueryTile, TileCorner<> {};

/// How far a block has searched through sequences of varying length.
struct WorkSearch {
  int passed_sequences = 0;
  int passed_tiles = 0;       ///< The tiles per head in the sequences passed.
  int checked_sequence = -1;  ///< The last sequence that was found to have all its pages.
};

/// The tile scheduler. A block's first tile is its block index. Later tiles are claimed from an atomic counter, so SMs
/// that had short tiles take more. Every function is warp-wide.
template <AttentionForm Form>
class WorkFinder {
 public:
  TILEWEFT_DEVICE explicit WorkFinder(const AttentionParams& params, const WorkSearch& search = {})
      : params_(params), setting_(params.setting), search_(search) {}

  [[nodiscard]] TILEWEFT_DEVICE const WorkSearch& search() const { return search_; }

  TILEWEFT_DEVICE Work next(bool is_first) {
    if (!is_first && params_.counters == nullptr) return {};
    const int drawn = !is_first && ptx::lane_index() == 0 ? ptx::increment_relaxed(params_.counters[0]) : 0;
    return find(is_first ? ptx::block_index() : ptx::block_count() + ptx::broadcast(drawn, 0));
  }

  /// The last block to finish clears the counters.
  TILEWEFT_DEVICE void finish() const {
    if (params_.counters == nullptr || ptx::lane_index() != 0) return;
    if (ptx::increment_global(params_.counters[1]) < ptx::block_count() - 1) return;
    params_.counters[0] = 0;
    params_.counters[1] = 0;
  }

 private:
  struct Choice {
    int head;
    int tile;  ///< Counted back from the sequence's end.
  };

  TILEWEFT_DEVICE Work find(int number) {
    if (number >= params_.tile_bound) return {};
    const int heads = setting_.queries.heads;
    const bool varies = setting_.queries.starts != nullptr;
    int sequence = 0;
    if (varies ? !seek(number, sequence) : !is_ours(setting_.queries.tokens)) return {};
    const Span queries = setting_.queries.span(sequence);
    // Sequences of equal length are ordered as if they were one sequence with all their heads.
    const Choice choice =
        choose(number, ceil_div(queries.length, Form.rows()), varies ? heads : heads * setting_.sequences);
    const int layer = choice.head / heads;
    return describe(sequence + layer, queries, choice.head - layer * heads, choice.tile);
  }

  /// Whether the decode kernel has left a sequence of so many queries to this kernel.
  [[nodiscard]] TILEWEFT_DEVICE bool is_ours(int queries) const {
    return params_.least_queries == nullptr || queries >= *params_.least_queries;
  }

  /// Finds the sequence of tile `number`, and renumbers the tile within that sequence. A block's tile numbers only
  /// rise, so the search resumes where it stopped, 32 sequences at a time.
  TILEWEFT_DEVICE bool seek(int& number, int& sequence) {
    const int lane = ptx::lane_index();
    const int slot = number / setting_.queries.heads;
    for (; search_.passed_sequences < setting_.sequences; search_.passed_sequences += warp_size) {
      const int own = search_.passed_sequences + lane;
      const int queries = own < setting_.sequences ? setting_.queries.span(own).length : 0;
      const int tiles = is_ours(queries) ? ceil_div(queries, Form.rows()) : 0;
      const int through = warp::running_sum(tiles);
      const int ended = ptx::count_lanes(search_.passed_tiles + through <= slot);
      if (ended < warp_size) {
        sequence = search_.passed_sequences + ended;
        number -= (search_.passed_tiles + ptx::broadcast(through - tiles, ended)) * setting_.queries.heads;
        return true;
      }
      search_.passed_tiles += ptx::broadcast(through, warp_size - 1);
    }
    return false;
  }

  /// A head's tiles run together, so that its keys are read from memory once. But the last heads are interleaved,
  /// longest tile first, so that all SMs finish together.
  [[nodiscard]] TILEWEFT_DEVICE Choice choose(int number, int tiles, int heads) const {
    const int last_heads = std::min(heads, ceil_div(params_.sorted_tiles, tiles));
    const int in_last = number - (heads - last_heads) * tiles;
    if (in_last < 0) return {number / tiles, number % tiles};
    return {heads - last_heads + in_last % last_heads, in_last / last_heads};
  }

  /// The keys of a sequence. If a page that its queries need is missing, the span is empty and invalid.
  TILEWEFT_DEVICE Span keys_of(int sequence, int queries) {
    if constexpr (Form.reads_cache) {
      const Span keys = params_.cache.span(sequence);
      if (sequence == search_.checked_sequence) return keys;
      if (!has_pages(params_.cache, sequence, setting_.mask.visible(0, queries - 1, queries, keys)))
        return {0, 0, false};
      search_.checked_sequence = sequence;
      return keys;
    } else {
      return params_.cache.lengths.data == nullptr ? setting_.keys.span(sequence) : params_.cache.span(sequence);
    }
  }

  TILEWEFT_DEVICE Work describe(int sequence, Span queries, int head, int tile) {
    const Span keys = keys_of(sequence, queries.length);
    const bool is_valid = queries.is_valid && keys.is_valid && !setting_.queries.is_contested(sequence);
    const int row = queries.length - (tile + 1) * Form.rows();
    const Range seen =
        setting_.mask.visible(std::max(row, 0), row + Form.rows() - 1, queries.length, is_valid ? keys : Span{});
    const Range reach = setting_.mask.reach(row, queries.length, keys);
    const int count = static_cast<int>(seen.size());
    const auto among_seen = [&](std::int64_t key) {
      return static_cast<int>(std::min(std::max(key - seen.begin, std::int64_t{-Form.rows()}), std::int64_t{count}));
    };
    Place key_place = setting_.keys.place(sequence, keys, setting_.key_head(head));
    key_place.row += static_cast<int>(seen.begin);
    const auto position = static_cast<int>(setting_.mask.position(row, queries.length, keys));
    return {{.blocks = std::max(ceil_div(count, Form.keys), 1),
             .keys = count,
             .first_key = among_seen(reach.begin),
             .end_key = among_seen(reach.end),
             .row = row,
             .head = head,
             .start = queries.start,
             .is_valid = is_valid,
             .query_place = setting_.queries.place(sequence, queries, head),
             .key_place = key_place},
            TileCorner<>::at({sequence, head, row, static_cast<int>(seen.begin), position})};
  }

  const AttentionParams& params_;
  const AttentionSetting& setting_;
  WorkSearch search_;
};

}  // namespace tileweft::detail::attention
