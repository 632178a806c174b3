#pragma once

#include "attention/decode/params.hpp"
#include "kernels/tile/scan.hpp"

namespace tileweft::detail::attention {

/// The split-KV scheduler. It lays the steps of all items end to end on a line, and gives each block an equal *share*:
///
///     items    | A A A A A A A A A A . | B . | C C C C C C . |      a letter is a step, a dot an item's fixed cost
///     blocks   |      0      |      1      |      2      | 3 |
///
/// Slightly larger shares are taken in two cases: if every item can then have blocks of its own (the line is then
/// measured in blocks, not steps), or if every block can then have whole items. Fewer results need merging, and blocks
/// that read adjacent heads stay in step, which suits memory. Every warp computes the schedule for itself, from the
/// sequence lengths. Every function is warp-wide.
class SplitFinder {
 public:
  TILEWEFT_DEVICE explicit SplitFinder(const DecodeParams& params) : params_(params), layout_(params.layout) {
    const int blocks = layout_.blocks.value();
    own_ = read(0);
    const int total = ptx::sum_lanes(lane_cost()) * layout_.items;
    share_ = layout_.even_share(total);
    if (const int items = sequences() * layout_.items; items > 1 && items <= blocks) {
      unit_ = layout_.largest_share(total);
      const bool fits = ptx::sum_lanes(lane_cost()) * layout_.items <= blocks;
      (fits ? share_ : unit_) = 1;
    } else if (const int first = ptx::broadcast(cost_of(own_), 0); std::int64_t{first} * items == total) {
      if (const int whole = layout_.whole_share(items, first); whole > 0) share_ = whole;
    }
    position_ = ptx::block_index() * share_;
    end_ = position_ + share_;
    cost_ = cost_of(own_);
    through_ = warp::running_sum(cost_ * layout_.items);
  }

  /// Finds the block's next split. Returns false if there is none.
  TILEWEFT_DEVICE bool next(KvSplit& split) {
    while (position_ < end_) {
      const int lane = ptx::count_lanes(through_ <= position_);
      if (lane == warp_size) {
        if (!read_more()) return false;
        continue;
      }
      const int cost = ptx::broadcast(cost_, lane);
      const int seen = ptx::broadcast(own_.seen, lane);
      const int length = ptx::broadcast(own_.length, lane);
      const int passed = position_ - (ptx::broadcast(through_, lane) - cost * layout_.items);
      const int item = static_cast<int>(static_cast<unsigned>(passed) / cost);
      const int start = position_ - (passed - item * cost);
      const int unit = unit_ == 1 ? 1 : static_cast<int>((DecodeForm::steps_for(seen) + cost - 1U) / cost);
      const int first = (position_ - start) * unit;
      const int steps = std::min(DecodeForm::steps_for(seen), (end_ - start) * unit) - first;
      position_ = start + cost;
      if (steps <= 0) continue;

      const int heads = layout_.head_items.divide(item);
      const int first_block = block_at(start);
      split = {.sequence = first_sequence_ + lane,
               .head = heads << layout_.head_bits,
               .row = (item - heads * layout_.head_items.value()) * layout_.item_rows.value(),
               .first_key = length - seen + first * step_keys,
               .keys = std::min(steps * step_keys, seen - first * step_keys),
               .steps = steps,
               .first_block = first_block,
               .blocks = block_at(position_ - 1 - (unit_ == 1 ? layout_.item_steps : 0)) - first_block + 1};
      return true;
    }
    return false;
  }

  /// Skips to the item at the end of the block's share.
  TILEWEFT_DEVICE void skip_to_last() { position_ = std::max(position_, end_ - 1); }

 private:
  static constexpr int step_keys = DecodeForm::step_keys;

  struct Keys {
    int length = 0;
    int seen = -1;  ///< How many of the last keys the queries can see. It is -1 past the last sequence.
  };

  [[nodiscard]] TILEWEFT_DEVICE int sequences() const { return params_.setting.sequences; }

  [[nodiscard]] TILEWEFT_DEVICE int block_at(int position) const { return static_cast<unsigned>(position) / share_; }

  /// The keys of sequence `first` + the lane's index.
  [[nodiscard]] TILEWEFT_DEVICE Keys read(int first) const {
    const int sequence = first + ptx::lane_index();
    if (sequence >= sequences()) return {};
    const Span span = params_.cache.span(sequence);
    return {span.length, static_cast<int>(std::min(std::max(layout_.reach - span.later, std::int64_t{0}),
                                                   std::int64_t{span.length}))};
  }

  TILEWEFT_DEVICE bool read_more() {
    first_sequence_ += warp_size;
    if (first_sequence_ >= sequences()) return false;
    own_ = read(first_sequence_);
    cost_ = cost_of(own_);
    through_ = ptx::broadcast(through_, warp_size - 1) + warp::running_sum(cost_ * layout_.items);
    return true;
  }

  /// The length that one item takes on the line.
  [[nodiscard]] TILEWEFT_DEVICE int cost_of(const Keys& keys) const {
    const int steps = DecodeForm::steps_for(keys.seen);
    const int room = unit_ == 1 ? steps + layout_.item_steps : static_cast<int>((steps + unit_ - 1U) / unit_);
    return keys.seen < 0 ? 0 : room;
  }

  /// The cost of one item from each of this lane's sequences, which are every 32nd.
  [[nodiscard]] TILEWEFT_DEVICE int lane_cost() const {
    int total = cost_of(own_);
    TILEWEFT_NO_UNROLL
    for (int first = warp_size; first < sequences(); first += warp_size) total += cost_of(read(first));
    return total;
  }

  const DecodeParams& params_;
  const DecodeLayout& layout_;
  int unit_ = 1;  ///< The most steps in one position on the line. An item's positions share its steps evenly.
  int share_ = 0;
  int position_ = 0;
  int end_ = 0;

  // The warp looks at 32 sequences at a time, one per lane.
  int first_sequence_ = 0;
  Keys own_;
  int cost_ = 0;
  int through_ = 0;  ///< Where this lane's sequence ends on the line.
};

/// Warp-wide: finds this block's splits of items that other blocks share.
TILEWEFT_DEVICE void find_shared_splits(const DecodeParams& params, SharedSplits& found) {
  int count = 0;
  KvSplit split{};
  TILEWEFT_NO_UNROLL
  for (SplitFinder finder(params); finder.next(split); finder.skip_to_last()) {
    if (ptx::lane_index() == 0 && split.blocks > 1) found.splits[count++] = split;
    ptx::sync_warp();
  }
  if (ptx::lane_index() == 0) found.count = count;
}

}  // namespace tileweft::detail::attention
