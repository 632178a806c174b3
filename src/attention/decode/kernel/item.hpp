#pragma once

#include "attention/common/partial.hpp"
#include "attention/decode/kernel/scheduler.hpp"

namespace tileweft::detail::attention {

/// Where the results of a split's item go. A *line* is a row of the item, numbered through all the item's heads.
///
/// If an item is split between blocks, each block stores its partial result, a *part*, in a workspace slot of its own.
/// The item's slots start at twice the index of its first block, and so end before the slots of the next split item.
template <DecodeForm Form>
class ItemResults {
 public:
  static constexpr int line_quads = Form.size / 4;

  struct Line {
    int number;
    int head;  ///< Counted from the item's first head.
    int row;   ///< Counted from the item's first row of that head.
  };

  TILEWEFT_DEVICE ItemResults(const DecodeParams& params, const KvSplit& split) : params_(params), split_(split) {}

  [[nodiscard]] TILEWEFT_DEVICE int parts() const { return split_.blocks; }
  [[nodiscard]] TILEWEFT_DEVICE int own_part() const { return ptx::block_index() - split_.first_block; }

  [[nodiscard]] TILEWEFT_DEVICE Line line(int number) const {
    const int head = layout().item_rows.divide(number);
    return {number, head, number - head * layout().item_rows.value()};
  }
  [[nodiscard]] TILEWEFT_DEVICE bool has(const Line& line) const {
    return line.number < layout().slot_rows() && split_.row + line.row < layout().rows;
  }

  [[nodiscard]] TILEWEFT_DEVICE Quad in_output(const Line& line, int column) const {
    const int row = split_.row + line.row;
    const int token = layout().group.divide(row);
    return {split_.sequence, token, (split_.head + line.head - token) * layout().group.value() + row, column};
  }

  [[nodiscard]] TILEWEFT_DEVICE float* in_slot(const Line& line, int part) const {
    const int slot = 2 * split_.first_block + part;
    return params_.partials + (line.number * layout().slots() + slot) * Form.row_floats();
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE const DecodeLayout& layout() const { return params_.layout; }

  const DecodeParams& params_;
  const KvSplit& split_;
};

}  // namespace tileweft::detail::attention
