#include "quant/formats/formats.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "quant/formats/host.hpp"
#include "quant/formats/nibbles.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::quant {
namespace {

/// The words in a cache line. A transposition moves this many columns at a time, so that it uses whole lines.
constexpr std::int64_t line_words = 16;

/// Calls `visit(row, column)` for these rows, in an order that suits both `matrix` and a row-major copy of it.
template <class Visit>
void for_each_element(const Matrix& matrix, Range rows, Visit visit) {
  const std::int64_t step = matrix.is_column_major() ? line_words : matrix.columns;
  for (std::int64_t first = 0; first < matrix.columns; first += step) {
    const std::int64_t end = std::min(first + step, matrix.columns);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for (std::int64_t column = first; column < end; ++column) visit(row, column);
    }
  }
}

/// Words that run along K only move. `to` is the first row of this batch.
void read_codes(const WeightLayout& layout, std::int64_t batch, Range outputs, std::uint32_t* to) {
  const Matrix from = layout.codes;
  if (from.columns == 0) return;
  for_each_element(from, outputs, [&](std::int64_t row, std::int64_t word) {
    to[row * from.columns + word] = load_word(from.at(batch, row, word));
  });
  if (layout.format == QuantFormat::float_zero) {
    for (std::int64_t word = outputs.begin * from.columns; word < outputs.end * from.columns; ++word) {
      to[word] = deinterleaved(to[word]);
    }
  }
  for (std::int64_t row = outputs.begin; row < outputs.end; ++row) {
    to[(row + 1) * from.columns - 1] &= last_word_mask(layout.k);
  }
}

/// Squares of 8 x 8 codes side by side, each a column of 8 words, so that the compiler works on several at once.
using Squares = std::array<std::array<std::uint32_t, line_words>, codes_per_word>;

/// Exchanges the two off-diagonal blocks of every block that is twice `Side` codes across.
template <unsigned Side>
void swap_blocks(Squares& squares, std::uint32_t low_codes) {
  for (unsigned row = 0; row < codes_per_word; ++row) {
    if ((row & Side) != 0) continue;
    for (std::int64_t square = 0; square < line_words; ++square) {
      const std::uint32_t difference = (squares[row][square] >> 4 * Side ^ squares[row + Side][square]) & low_codes;
      squares[row][square] ^= difference << 4 * Side;
      squares[row + Side][square] ^= difference;
    }
  }
}

/// AWQ's words run along N, so each square of 8 inputs and 8 outputs is transposed.
void read_awq_codes(const WeightLayout& layout, std::int64_t batch, Range outputs, std::uint32_t* to) {
  constexpr std::array<int, codes_per_word> nibble_of{0, 4, 1, 5, 2, 6, 3, 7};
  const Matrix from = layout.codes;
  const std::int64_t row_words = ceil_div(layout.k, codes_per_word);
  const std::int64_t first_word = outputs.begin / codes_per_word;
  const std::int64_t step = from.row_stride * size_of(from.dtype);
  std::vector<Squares> strip(ceil_div(outputs.size(), codes_per_word));
  for (std::int64_t word = 0; word < row_words; word += line_words) {
    const std::int64_t first_input = word * codes_per_word;
    const std::int64_t inputs = std::min(line_words * codes_per_word, layout.k - first_input);
    std::ranges::fill(strip, Squares{});
    // Each input's words are taken together: rows that lie a large power of two apart evict each other from the cache.
    for (std::int64_t input = 0; input < inputs; ++input) {
      const std::byte* line = from.at(batch, first_word, first_input + input);
      // The hardware does not foresee a jump to another page.
      const std::byte* later = from.at(batch, first_word, std::min(first_input + input + 16, layout.k - 1));
      for (std::int64_t place = 0; place < std::ssize(strip); place += line_words / 2)
        __builtin_prefetch(later + place * step);
      for (std::int64_t place = 0; place < std::ssize(strip); ++place) {
        strip[place][input % codes_per_word][input / codes_per_word] = load_word(line + place * step);
      }
    }
    for (std::int64_t first = outputs.begin; first < outputs.end; first += codes_per_word) {
      Squares& squares = strip[(first - outputs.begin) / codes_per_word];
      swap_blocks<4>(squares, 0x0000FFFFU);
      swap_blocks<2>(squares, 0x00FF00FFU);
      swap_blocks<1>(squares, 0x0F0F0F0FU);
      for (std::int64_t row = first; row < std::min(first + codes_per_word, outputs.end); ++row) {
        std::copy_n(squares[nibble_of[row - first]].begin(), ceil_div(inputs, codes_per_word),
                    to + row * row_words + word);
      }
    }
  }
}

void read_floats(const Matrix& from, std::int64_t batch, Range outputs, float* to) {
  for_each_element(from, outputs, [&](std::int64_t row, std::int64_t group) {
    to[row * from.columns + group] = load_element(from.at(batch, row, group), from.dtype);
  });
}

/// The zero of output `row`, given the word that holds it.
std::uint32_t integer_zero(std::uint32_t word, std::int64_t row, QuantFormat format, GptqZeros reading) {
  const auto own = [&](std::uint32_t codes) { return code_at(&codes, row % codes_per_word); };
  if (format == QuantFormat::awq) return own(deinterleaved(word));
  if (reading == GptqZeros::as_stored) return own(word);
  if (reading == GptqZeros::add_one) return own(word) + 1;
  return reading == GptqZeros::wrap ? (own(word) + 1) % 16 : own(word + 0x11111111U);
}

void require_finite(std::string_view operation, std::string_view name, const std::vector<float>& table,
                    const WeightData& weight, float largest) {
  const auto bad = std::ranges::find_if_not(table, [&](float value) { return std::abs(value) <= largest; });
  if (bad == table.end()) return;
  const std::int64_t row = (bad - table.begin()) / weight.groups;
  fail(ErrorKind::invalid_argument, "{}: the {} of output {} in group {}{} is {}, but must be finite{}", operation,
       name, row % weight.n, (bad - table.begin()) % weight.groups,
       weight.batched ? fmt::format(" of weight {}", row / weight.n) : "", *bad, std::isfinite(*bad) ? " as f16" : "");
}

/// Kernels hold zeros as f16, whatever type the table came in.
void narrow_zeros(std::string_view operation, WeightData& weight) {
  require_finite(operation, "zero", weight.zeros, weight, 65504);
  std::int64_t changed = 0;
  for (float& zero : weight.zeros) {
    const float narrow = rounded(zero, DType::f16);
    changed += narrow == zero ? 0 : 1;
    zero = narrow;
  }
  if (changed > 0) {
    weight.warnings.push_back(
        fmt::format("{}: {} of {} zeros were rounded to f16", operation, changed, weight.zeros.size()));
  }
}

}  // namespace

WeightData read_weight(std::string_view operation, const WeightLayout& layout,
                       const std::function<GptqZeros()>& choose) {
  WeightData weight{.batched = layout.batched,
                    .batches = layout.codes.batches,
                    .n = layout.n,
                    .k = layout.k,
                    .groups = layout.groups(),
                    .scale_dtype = layout.scales.dtype,
                    .is_e2m1 = layout.format == QuantFormat::e2m1};
  allocate(operation, weight, layout.zeros.has_value());
  const GptqZeros gptq_zeros = choose();
  for (std::int64_t input = 0; input < weight.k; ++input) {
    weight.group_of[input] =
        layout.g_idx.empty() ? static_cast<std::int32_t>(input / layout.group_length) : layout.g_idx[input];
  }
  for_each_band(weight, [&](std::int64_t batch, Range outputs) {
    const auto read = layout.format == QuantFormat::awq ? read_awq_codes : read_codes;
    read(layout, batch, outputs, weight.codes.data() + batch * weight.n * weight.row_words());
    const std::int64_t table = batch * weight.n * weight.groups;
    read_floats(layout.scales, batch, outputs, weight.scales.data() + table);
    if (!layout.zeros) return;
    const Matrix from = *layout.zeros;
    float* zeros = weight.zeros.data() + table;
    if (layout.format == QuantFormat::float_zero) return read_floats(from, batch, outputs, zeros);
    for_each_element(from, outputs, [&](std::int64_t row, std::int64_t group) {
      const std::uint32_t word = load_word(from.at(batch, row / codes_per_word, group));
      zeros[row * from.columns + group] = static_cast<float>(integer_zero(word, row, layout.format, gptq_zeros));
    });
  });
  require_finite(operation, "scale", weight.scales, weight, std::numeric_limits<float>::max());
  if (layout.format == QuantFormat::float_zero) narrow_zeros(operation, weight);
  drop_symmetric_zeros(weight);
  return weight;
}

}  // namespace tileweft::detail::quant
