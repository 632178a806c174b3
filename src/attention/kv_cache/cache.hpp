#pragma once

#include "attention/common/geometry.hpp"

namespace tileweft::detail::attention {

/// A matrix of i32, in the form that a kernel indexes most quickly.
struct Integers {
  const int* data = nullptr;
  int rows = 0;
  int columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  static Integers of(const Matrix& matrix) {
    return {reinterpret_cast<const int*>(matrix.data), static_cast<int>(matrix.rows), static_cast<int>(matrix.columns),
            matrix.row_stride, matrix.column_stride};
  }

  [[nodiscard]] constexpr const int& at(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
};

/// Where the keys and values of a KV cache lie, in stacks whose layers are pages. Without a page table, sequence s has
/// the single page s. The host and the kernels share these rules.
struct Cache {
  /// [rank][sequence]: this rank's lengths, and then the later ranks' if the options need them. Without data, every
  /// sequence fills its capacity.
  Integers lengths = {};
  int appended = 0;
  int appended_later = 0;  ///< The keys appended on the last rank, if this rank is not the last.
  Integers table = {};
  Divisor page_size{1};
  int pages = 0;
  int capacity = 0;          ///< The most keys in a sequence.
  bool is_constant = false;  ///< Whether `lengths` and `table` may be read while the previous kernel runs.

  /// The keys of a sequence. The span is empty and invalid if the length is out of range.
  [[nodiscard]] constexpr Span span(int sequence) const {
    if (lengths.data == nullptr) return {0, capacity};
    const int length = lengths.at(0, sequence);
    if (length < 0 || length > capacity - appended) return {0, 0, false};
    std::int64_t later = appended_later;
    for (int row = 1; row < lengths.rows && later < INT32_MAX; ++row) later += std::max(lengths.at(row, sequence), 0);
    return {0, length + appended, true, static_cast<int>(std::min(later, std::int64_t{INT32_MAX}))};
  }

  /// The entry of the page table, unchecked: see `has_page`.
  [[nodiscard]] constexpr int page(int sequence, int number) const {
    return table.data == nullptr ? sequence : table.at(sequence, number);
  }
  [[nodiscard]] constexpr int page_of(int sequence, int key) const { return page(sequence, page_size.divide(key)); }
  [[nodiscard]] constexpr bool has_page(int page) const { return page >= 0 && page < pages; }
  [[nodiscard]] constexpr int row_of(int key) const { return key - page_size.divide(key) * page_size.value(); }

  /// The entries of a sequence's page table that `keys` need.
  [[nodiscard]] constexpr Range entries(Range keys) const {
    if (table.data == nullptr || keys.size() <= 0) return {};
    return {page_size.divide(static_cast<int>(keys.begin)), page_size.divide(static_cast<int>(keys.end) - 1) + 1};
  }
};

/// A stack of 16-bit elements, whose rows a kernel fetches one by one.
struct RowSource {
  std::byte* data;
  std::int64_t layer_bytes;
  std::int64_t head_bytes;
  std::int64_t token_bytes;
  std::int64_t column_stride;
  int columns;
  bool is_aligned;  ///< Whether the rows are whole 16-byte vectors.

  [[nodiscard]] constexpr std::byte* row(int layer, int head, int token) const {
    return data + layer * layer_bytes + head * head_bytes + token * token_bytes;
  }
};

/// A cache, with its tensors.
struct CachedKeys : Cache {
  RowSource k;
  RowSource v;
};

}  // namespace tileweft::detail::attention
