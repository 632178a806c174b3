#pragma once

#include "attention/common/partial.hpp"
#include "attention/decode/params.hpp"

namespace tileweft::detail::attention {

/// Where a split's item has its queries and its results. A *line* is a row of the item, numbered through all the item's
/// heads.
///
/// If an item is split between blocks, each block stores its partial result, a *part*, in a workspace slot of its own.
/// The item's slots start at twice the index of its first block, and so end before the slots of the next split item.
template <DecodeForm Form>
class Item {
 public:
  static constexpr int line_quads = Form.size / 4;

  struct Line {
    int head;  ///< Counted from the item's first head.
    int row;   ///< Counted from the item's first row of that head.
  };

  TILEWEFT_DEVICE Item(const DecodeParams& params, const KvSplit& split) : params_(params), split_(split) {}

  [[nodiscard]] TILEWEFT_DEVICE const ItemShape& shape() const { return Form.mixes ? split_.shape : layout().shape; }
  [[nodiscard]] TILEWEFT_DEVICE int kv_blocks() const { return split_.steps << shape().head_bits; }
  [[nodiscard]] TILEWEFT_DEVICE int parts() const { return split_.blocks; }
  [[nodiscard]] TILEWEFT_DEVICE int part_of(int block) const { return block - split_.first_block; }

  [[nodiscard]] TILEWEFT_DEVICE Line line(int number) const {
    return {number >> shape().row_bits, number & (shape().item_rows() - 1)};
  }
  /// Whether the line lies before the end of its KV head's rows.
  [[nodiscard]] TILEWEFT_DEVICE bool has(const Line& line) const { return split_.row + line.row < shape().rows; }

  /// The line's token, counted within its sequence.
  [[nodiscard]] TILEWEFT_DEVICE int token_of(const Line& line) const {
    return layout().group.divide(split_.row + line.row);
  }
  [[nodiscard]] TILEWEFT_DEVICE int query_head_of(const Line& line) const {
    return (split_.head + line.head - token_of(line)) * layout().group.value() + split_.row + line.row;
  }

  /// A line's place in `q` and in `o`.
  [[nodiscard]] TILEWEFT_DEVICE Quad quad_of(const Line& line, int column) const {
    if (Form.mixes && params_.setting.queries.starts != nullptr)
      return {0, split_.first_token + token_of(line), query_head_of(line), column};
    return {split_.sequence, token_of(line), query_head_of(line), column};
  }

  /// The address of a line's query, or null past the KV head's last row.
  [[nodiscard]] TILEWEFT_DEVICE const std::byte* query(const Line& line) const {
    const Quad quad = quad_of(line, 0);
    return has(line) ? params_.q.row(quad.layer, quad.head, quad.token) : nullptr;
  }

  [[nodiscard]] TILEWEFT_DEVICE float* in_slot(int line_number, int part) const {
    const int slot = 2 * split_.first_block + part;
    return params_.partials + (line_number * layout().slots() + slot) * Form.row_floats();
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE const DecodeLayout& layout() const { return params_.layout; }

  const DecodeParams& params_;
  const KvSplit& split_;
};

}  // namespace tileweft::detail::attention
