#pragma once

#include <type_traits>

#include "attention/decode/kernel/sequences.hpp"

namespace tileweft::detail::attention {

/// The split-KV scheduler. It lays the steps of all items end to end on a line, and gives each block an equal *share*:
///
///     items    | A A A A A A A A A A . | B . | C C C C C C . |      a letter is a step, a dot an item's fixed cost
///     blocks   |      0      |      1      |      2      | 3 |
///
/// Slightly larger shares are taken in two cases: if every item can then have blocks of its own (the line is then
/// measured in blocks, not steps), or if every block can then have whole items. Fewer results need merging, and blocks
/// that read adjacent heads stay in step, which suits memory. Every warp computes the schedule for itself, from the
/// sequence lengths, unless the host has made a `KnownLine`. Every function is warp-wide.
template <DecodeForm Form>
class SplitFinder {
 public:
  using Sequences = std::conditional_t<Form.mixes, MixedSequences<Form>, PlainSequences<Form>>;

  TILEWEFT_DEVICE SplitFinder(const DecodeParams& params, int block)
      : params_(params), layout_(params.layout), sequences_(params), share_(params.line.share.value()) {
    const int length = is_known() ? params.line.length : lay_out();
    end_ = (block + 1) * share_;
    position_ = block * share_ < length ? block * share_ : end_;
  }

  [[nodiscard]] TILEWEFT_DEVICE const Sequences& sequences() const { return sequences_; }

  /// Finds the block's next split. Returns false if there is none.
  TILEWEFT_DEVICE bool next(KvSplit& split) {
    if (is_known()) {
      const auto block_at = [&](int position) { return params_.line.share.divide(position); };
      while (position_ < std::min(end_, params_.line.length)) {
        if (take(known_item(), block_at, split)) return true;
      }
      return false;
    }
    const auto block_at = [&](int position) { return static_cast<int>(static_cast<unsigned>(position) / share_); };
    while (position_ < end_) {
      if (const int lane = ptx::count_lanes(through_ <= position_); lane < warp_size) {
        if (take(item_of_lane(lane), block_at, split)) return true;
      } else if (!read_more()) {
        break;
      }
    }
    return false;
  }

  /// Skips to the item at the end of the block's share.
  TILEWEFT_DEVICE void skip_to_last() { position_ = std::max(position_, end_ - 1); }

 private:
  static constexpr int step_keys = DecodeForm::step_keys;

  /// An item on the line.
  struct Placed {
    int sequence;
    int number;  ///< Within its sequence.
    SequenceWork work;
    int start;
    int room;
    int position_steps;  ///< As in `KnownLine`.
  };

  [[nodiscard]] TILEWEFT_DEVICE bool is_known() const { return params_.line.length > 0; }

  /// Reads the lengths, and chooses the shares. Returns a bound on the line's length.
  TILEWEFT_DEVICE int lay_out() {
    const int blocks = layout_.blocks.value();
    const auto [items, total] = sequences_.survey(own_);
    share_ = layout_.even_share(total);
    if (items > 1 && items <= blocks) {
      unit_ = layout_.largest_share(total);
      const bool fits = ptx::sum_lanes(lane_length()) <= blocks;
      (fits ? share_ : unit_) = 1;
    } else if (const int first = ptx::broadcast(room_of(own_), 0); std::int64_t{first} * items == total) {
      if (const int whole = layout_.whole_share(items, first); whole > 0) share_ = whole;
    }
    room_ = room_of(own_);
    through_ = warp::running_sum(room_ * sequences_.items_of(own_.queries));
    return total;
  }

  /// The item at `position_`, on a known line.
  [[nodiscard]] TILEWEFT_DEVICE Placed known_item() const {
    const KnownLine& line = params_.line;
    const int item = line.room.divide(position_);
    const int sequence = line.items.divide(item);
    return {sequence,
            item - sequence * line.items.value(),
            {params_.setting.queries.tokens, line.seen, line.end_key},
            item * line.room.value(),
            line.room.value(),
            line.position_steps};
  }

  /// The item at `position_`, which lies in that lane's sequence.
  [[nodiscard]] TILEWEFT_DEVICE Placed item_of_lane(int lane) const {
    const SequenceWork work{Form.mixes ? ptx::broadcast(own_.queries, lane) : params_.setting.queries.tokens,
                            ptx::broadcast(own_.seen, lane), ptx::broadcast(own_.end_key, lane)};
    const int room = ptx::broadcast(room_, lane);
    const int passed = position_ - (ptx::broadcast(through_, lane) - room * sequences_.items_of(work.queries));
    const int number = static_cast<int>(static_cast<unsigned>(passed) / room);
    const int position_steps = unit_ == 1 ? 0 : static_cast<int>((DecodeForm::steps_for(work.seen) + room - 1U) / room);
    return {first_sequence_ + lane, number, work, position_ - (passed - number * room), room, position_steps};
  }

  /// Moves past an item. Returns whether any of its steps starts within this block's share: those are the `split`.
  template <class BlockAt>
  TILEWEFT_DEVICE bool take(const Placed& item, const BlockAt& block_at, KvSplit& split) {
    position_ = item.start + item.room;
    const ItemShape shape = sequences_.shape_of(item.work.queries);
    const int all_steps = DecodeForm::steps_for(item.work.seen);
    const int bits = item.position_steps == 0 ? shape.step_bits(Form) : 0;
    const auto steps_before = [&](int position) {
      return ((position - item.start) * std::max(item.position_steps, 1) + (1 << bits) - 1) >> bits;
    };
    const int first = steps_before(std::max(end_ - share_, item.start));
    const int steps = std::min(all_steps, steps_before(end_)) - first;
    if (steps <= 0) return false;

    // The items of one KV head lie far apart on the line, so blocks read them at the same time, and share L2.
    const int lap = layout_.heads.divide(item.number << shape.head_bits);
    const int first_block = block_at(item.start);
    const int last_step = item.position_steps == 0 ? item.start + ((all_steps - 1) << bits) : position_ - 1;
    split = {.sequence = item.sequence,
             .head = (item.number << shape.head_bits) - lap * layout_.heads.value(),
             .row = lap << shape.row_bits,
             .first_key = item.work.end_key - item.work.seen + first * step_keys,
             .keys = std::min(steps * step_keys, item.work.seen - first * step_keys),
             .steps = steps,
             .first_block = first_block,
             .blocks = block_at(last_step) - first_block + 1,
             .first_token = Form.mixes ? params_.setting.queries.span(item.sequence).start : 0,
             .shape = Form.mixes ? shape : ItemShape{}};
    return true;
  }

  TILEWEFT_DEVICE bool read_more() {
    first_sequence_ += warp_size;
    if (first_sequence_ >= sequences_.count()) return false;
    own_ = sequences_.read(first_sequence_);
    room_ = room_of(own_);
    through_ = ptx::broadcast(through_, warp_size - 1) + warp::running_sum(room_ * sequences_.items_of(own_.queries));
    return true;
  }

  /// The length that one item takes on the line.
  [[nodiscard]] TILEWEFT_DEVICE int room_of(const SequenceWork& work) const {
    const ItemShape shape = sequences_.shape_of(work.queries);
    const int steps = DecodeForm::steps_for(work.seen);
    const unsigned most = unit_ >> shape.step_bits(Form);
    const int room = unit_ == 1 ? shape.cost(steps, Form) : static_cast<int>((steps + most - 1) / most);
    return work.queries == 0 ? 0 : room;
  }

  /// The length of this lane's sequences, which are every 32nd.
  [[nodiscard]] TILEWEFT_DEVICE int lane_length() const {
    const auto length_of = [&](const SequenceWork& work) { return room_of(work) * sequences_.items_of(work.queries); };
    int total = length_of(own_);
    TILEWEFT_NO_UNROLL
    for (int first = warp_size; first < sequences_.count(); first += warp_size)
      total += length_of(sequences_.read(first));
    return total;
  }

  const DecodeParams& params_;
  const DecodeLayout& layout_;
  Sequences sequences_;
  int unit_ = 1;  ///< The most cost in one position on the line. An item's positions share its steps evenly.
  int share_;
  int position_ = 0;
  int end_ = 0;

  // The warp looks at 32 sequences at a time, one per lane.
  int first_sequence_ = 0;
  SequenceWork own_;
  int room_ = 0;
  int through_ = 0;  ///< Where this lane's sequence ends on the line.
};

/// Warp-wide: finds a block's splits of items that other blocks share.
template <DecodeForm Form>
TILEWEFT_DEVICE void find_shared_splits(const DecodeParams& params, int block, SharedSplits& found) {
  int count = 0;
  KvSplit split{};
  TILEWEFT_NO_UNROLL
  for (SplitFinder<Form> finder(params, block); finder.next(split); finder.skip_to_last()) {
    if (ptx::lane_index() == 0 && split.blocks > 1) found.splits[count++] = split;
    ptx::sync_warp();
  }
  if (ptx::lane_index() == 0) found.count = count;
}

}  // namespace tileweft::detail::attention
