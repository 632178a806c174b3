#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "runtime/arithmetic.hpp"

namespace tileweft::detail {

/// What a grid prefetches into L2 as it starts, so that memory works while the loaders find their first tiles. Any
/// block may ask for any line, so this needs far less arithmetic than a schedule does.
///
/// A *stream* is one row of `a` or `b`, from where one of K's parts (its splits or pieces) starts. Streams are numbered
/// by part, then by row, with the rows of b after those of a.
struct PrefetchParams {
  static constexpr int line_bytes = 128;

  struct Rows {
    const std::byte* first = nullptr;
    std::int64_t stride = 0;  ///< In bytes.
    int count = 0;
  };
  /// How K is divided. Part i starts at the step `i * steps`, rounded down.
  struct Parts {
    int count = 1;
    float steps = 0;
    int step_bytes = line_bytes;
  };

  Rows a = {};
  Rows b = {};
  Parts parts = {};
  int blocks = 0;  ///< The blocks of the first wave, which share the streams.
  Divisor rows = Divisor(a.count + b.count);
  int streams = (a.count + b.count) * parts.count;
  int lines = 0;  ///< From the start of each stream.

  /// Asks for what memory delivers before the first loads, since more would only delay them. Each row has `row_bytes`.
  void set_lines(double memory_bytes_per_second, std::int64_t row_bytes, int most) {
    constexpr double lead_seconds = 0.7e-6;
    const double wanted = std::ceil(lead_seconds * memory_bytes_per_second / std::max(streams, 1) / line_bytes);
    const auto last_start =
        static_cast<std::int64_t>(static_cast<float>(parts.count - 1) * parts.steps) * parts.step_bytes;
    const auto left = static_cast<double>(ceil_div(row_bytes - last_start, line_bytes));
    lines = static_cast<int>(std::min({wanted, left, static_cast<double>(most)}));
  }
};

}  // namespace tileweft::detail
