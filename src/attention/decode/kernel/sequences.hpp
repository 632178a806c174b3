#pragma once

#include <utility>

#include "attention/decode/params.hpp"
#include "kernels/tile/scan.hpp"

// What the scheduler knows of a call's sequences. A warp looks at 32 of them at a time, one per lane. Each form uses
// one of the two classes here, which have the same interface.

namespace tileweft::detail::attention {

/// The work in one sequence.
struct SequenceWork {
  int queries = 0;  ///< 0 if the decode kernel has nothing to do there.
  int seen = 0;     ///< How many keys the queries see between them.
  int end_key = 0;  ///< Where those keys end.
};

/// A number of items, and the sum of their costs.
struct LineTotals {
  int items = 0;
  int length = 0;
};

/// Sequences with equally many queries, which end at the last key of a cache.
template <DecodeForm Form>
class PlainSequences {
 public:
  TILEWEFT_DEVICE explicit PlainSequences(const DecodeParams& params) : params_(params) {}

  [[nodiscard]] TILEWEFT_DEVICE int count() const { return params_.setting.sequences; }
  [[nodiscard]] TILEWEFT_DEVICE const ItemShape& shape_of(int /*queries*/) const { return params_.layout.shape; }
  [[nodiscard]] TILEWEFT_DEVICE int items_of(int /*queries*/) const { return params_.layout.items; }

  /// The work in sequence `first` + the lane's index.
  [[nodiscard]] TILEWEFT_DEVICE SequenceWork read(int first) const {
    const int sequence = first + ptx::lane_index();
    if (sequence >= count()) return {};
    const Span keys = params_.cache.span(sequence);
    const std::int64_t reach = std::max(params_.layout.reach - keys.later, std::int64_t{0});
    return {params_.setting.queries.tokens, static_cast<int>(std::min(reach, std::int64_t{keys.length})), keys.length};
  }

  /// Warp-wide: adds up all the sequences, and gives `own` what `read(0)` would. It is called before any `read`.
  TILEWEFT_DEVICE LineTotals survey(SequenceWork& own) const {
    own = read(0);
    int cost = cost_of(own);
    TILEWEFT_NO_UNROLL
    for (int first = warp_size; first < count(); first += warp_size) cost += cost_of(read(first));
    return {count() * params_.layout.items, ptx::sum_lanes(cost) * params_.layout.items};
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE int cost_of(const SequenceWork& work) const {
    return work.queries == 0 ? 0 : params_.layout.shape.cost(DecodeForm::steps_for(work.seen), Form);
  }

  const DecodeParams& params_;
};

/// A sequence's keys, in a cache or between the entries of `cu_seqlens_k`.
TILEWEFT_DEVICE Span key_span(const DecodeParams& params, int sequence) {
  if (params.setting.keys.starts == nullptr) return params.cache.span(sequence);
  const Span keys = params.setting.keys.span(sequence);
  return keys.is_valid ? keys : Span{0, 0, false};
}

/// Sequences of any lengths, of which the long ones may be left to the forward kernel: see `Division`.
template <DecodeForm Form>
class MixedSequences {
 public:
  TILEWEFT_DEVICE explicit MixedSequences(const DecodeParams& params)
      : params_(params), count_(params.setting.sequences) {}

  [[nodiscard]] TILEWEFT_DEVICE int count() const { return count_; }
  [[nodiscard]] TILEWEFT_DEVICE ItemShape shape_of(int queries) const {
    return params_.layout.shape_for(queries * params_.layout.group.value(), Form);
  }
  [[nodiscard]] TILEWEFT_DEVICE int items_of(int queries) const { return params_.layout.items_of(shape_of(queries)); }
  /// The sequences with at least so many queries are the forward kernel's.
  [[nodiscard]] TILEWEFT_DEVICE int verdict() const { return verdict_; }

  [[nodiscard]] TILEWEFT_DEVICE SequenceWork read(int first) const {
    const int sequence = first + ptx::lane_index();
    if (sequence >= count_) return {};
    const int queries = params_.setting.queries.span(sequence).length;
    const Span keys = key_span(params_, sequence);
    const Range seen = params_.setting.mask.visible(0, queries - 1, queries, keys);
    return {queries < verdict_ ? queries : 0, static_cast<int>(seen.size()), keys.start + static_cast<int>(seen.end)};
  }

  TILEWEFT_DEVICE LineTotals survey(SequenceWork& own) {
    const Division& division = params_.division;
    LineTotals all;
    Workload longs;
    int long_length = 0;
    TILEWEFT_NO_UNROLL
    for (int first = 0, tokens = 0; first < count_; first += warp_size) {
      SequenceWork work = read(first);
      ptx::sync_warp();
      if (params_.setting.queries.starts != nullptr) limit_tokens(first, work, tokens);
      if (first == 0) own = work;
      const ItemShape shape = shape_of(work.queries);
      const int items = params_.layout.items_of(shape);
      const int steps = DecodeForm::steps_for(work.seen);
      const int length = items * shape.cost(steps, Form);
      all = {all.items + items, all.length + length};
      if (work.queries < division.least_queries) continue;
      longs.add(division.costs.of_sequence(work.queries, work.seen, items, steps << shape.head_bits));
      long_length += length;
    }
    ptx::sync_warp();
    if (!ptx::all_lanes(longs.items == 0) && division.costs.prefers_forward(of_all_lanes(longs))) {
      verdict_ = division.least_queries;
      all = {all.items - longs.items, all.length - long_length};
      if (own.queries >= verdict_) own.queries = 0;
    }
    return {ptx::sum_lanes(all.items), ptx::sum_lanes(all.length)};
  }

 private:
  /// A `cu_seqlens_q` that decreases can claim its tokens many times over, which would overflow the sums. The sequences
  /// are dropped from where it has claimed more than there are.
  TILEWEFT_DEVICE void limit_tokens(int first, SequenceWork& work, int& tokens) {
    const int most = params_.setting.queries.tokens;
    const int before = std::exchange(tokens, tokens + ptx::sum_lanes(work.queries));
    if (tokens <= most) return;
    const int kept = ptx::count_lanes(before + warp::running_sum(work.queries) - work.queries <= most);
    count_ = std::min(count_, first + kept);
    if (ptx::lane_index() >= kept) work.queries = 0;
  }

  TILEWEFT_DEVICE static Workload of_all_lanes(const Workload& own) {
    int longest = own.longest_tile;
    TILEWEFT_UNROLL
    for (int mask = 1; mask < warp_size; mask *= 2) longest = std::max(longest, ptx::exchange(longest, mask));
    return {ptx::sum_lanes(own.items), ptx::sum_lanes(own.kv_blocks), ptx::sum_lanes(own.tiles),
            ptx::sum_lanes(own.tile_blocks), longest};
  }

  const DecodeParams& params_;
  int count_;
  int verdict_ = Division::none;
};

}  // namespace tileweft::detail::attention
