#pragma once

#include "attention/decode_buffers.hpp"
#include "attention/decode_work.hpp"
#include "attention/partial.hpp"
#include "tileweft/detail/ptx/atomic.hpp"

namespace tileweft::detail {

/// Merges the results of an item, in order of their places: first those on a block's desks, and then the blocks'.
///
/// Of the blocks in a group, the last to finish merges for all, so none waits. One SM would be slow to read the results
/// of a hundred others, so more than 32 go in groups of 16, and those in one more. It is for all consumers together.
template <DecodeForm Form>
class DecodeCombiner {
 public:
  static constexpr int threads = Form.consumers * warp_size;

  TILEWEFT_DEVICE static void sync() { ptx::sync_named(1, threads); }

  TILEWEFT_DEVICE DecodeCombiner(const DecodeParams& params, DecodeBuffers<Form>& shared, const Piece& piece)
      : params_(params),
        layout_(params.layout),
        shared_(shared),
        piece_(piece),
        first_block_(piece.first_block()),
        blocks_(piece.blocks()) {}

  /// Gives `sink` the item's results, if this block is the last that they wait for.
  template <class Sink>
  TILEWEFT_DEVICE void run(Sink& sink) const {
    const int fan_bits = blocks_ <= 32 ? 5 : 4;
    Group group{.parts = blocks_};
    int own = ptx::block_index() - first_block_;
    sync();
    TILEWEFT_NO_UNROLL
    while (true) {
      const bool is_final = group.parts == 1;
      if (is_final) sink.prepare();
      float* const slot = slot_at(group.level + 1, own);
      for_each_quad([&](int head, int row, int place, int column) {
        const Partial partial = group.level < 0 ? merge_desks(head, row, column) : merge_slots(group, place, column);
        is_final ? sink.write(partial, quad_of(head, row, column)) : partial.store(slot + place, Form.size, column);
      });
      sync();
      if (is_final) return;
      const int first = own >> fan_bits << fan_bits;
      group = {group.level + 1, first, std::min(group.parts - first, 1 << fan_bits),
               ((group.parts - 1) >> fan_bits) + 1};
      own >>= fan_bits;
      if (!is_last_of(group)) return;
    }
  }

 private:
  /// Some of the results that the item has at a level, which are merged into one of the next level's `parts`.
  struct Group {
    int level = -1;
    int first = 0;
    int count = 0;
    int parts = 0;
  };

  /// Calls `action` with an item's head, its row, the place of that row in a slot, and a column.
  template <class Action>
  TILEWEFT_DEVICE void for_each_quad(const Action& action) const {
    constexpr int quads = Form.size / 4;
    const unsigned thread = ptx::thread_index();
    TILEWEFT_NO_UNROLL
    for (int line = thread / quads; line < layout_.slot_rows(); line += threads / quads) {
      const int head = layout_.item_rows.divide(line);
      const int row = line - head * layout_.item_rows.value();
      if (piece_.row + row < layout_.rows)
        action(head, row, line * layout_.slots() * Form.row_floats(), thread % quads * 4);
    }
  }

  [[nodiscard]] TILEWEFT_DEVICE Quad quad_of(int head, int row, int column) const {
    const int token = layout_.group.divide(piece_.row + row);
    return {piece_.sequence, token, (piece_.head + head - token) * layout_.group.value() + piece_.row + row, column};
  }

  [[nodiscard]] TILEWEFT_DEVICE Partial merge_desks(int head, int row, int column) const {
    const int bits = layout_.head_bits + layout_.tile_bits;
    const int first = (head << layout_.tile_bits) + row / DecodeForm::tile_rows;
    return Partial::merge<Form.consumers>(Form.consumers >> bits, params_.setting.scores.factor, [&](int i) {
      return Partial::load(shared_.desks[first + (i << bits)].partials[row % DecodeForm::tile_rows].data(), Form.size,
                           column);
    });
  }

  [[nodiscard]] TILEWEFT_DEVICE Partial merge_slots(const Group& group, int place, int column) const {
    const float* const first = slot_at(group.level, group.first) + place;
    const float* const second = slot_at(group.level, group.first + 1) + place;
    return Partial::merge<16>(group.count, params_.setting.scores.factor, [&](int i) {
      return Partial::load(i == 0 ? first : second + std::ptrdiff_t{i - 1} * Form.row_floats(), Form.size, column);
    });
  }

  /// An item's nth result takes a slot of its nth block. It is the last item of its first block, and the first of the
  /// others.
  [[nodiscard]] TILEWEFT_DEVICE int slot_of(int level, int part) const {
    return (2 * level + (part == 0 ? 1 : 0)) * layout_.blocks.value() + first_block_ + part;
  }

  /// The same row of every slot lies together, so that the loads of a merge differ only by constants.
  [[nodiscard]] TILEWEFT_DEVICE float* slot_at(int level, int part) const {
    return params_.partials + slot_of(level, part) * Form.row_floats();
  }

  [[nodiscard]] TILEWEFT_DEVICE bool is_last_of(const Group& group) const {
    if (ptx::thread_index() == 0) {
      int& counter = params_.counters[slot_of(group.level, group.first)];
      shared_.is_last = ptx::increment_global(counter) + 1 == group.count;
      if (shared_.is_last) counter = 0;
    }
    sync();
    return shared_.is_last;
  }

  const DecodeParams& params_;
  const DecodeLayout& layout_;
  DecodeBuffers<Form>& shared_;
  const Piece& piece_;
  int first_block_;
  int blocks_;
};

}  // namespace tileweft::detail
