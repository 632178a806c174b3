#include "tools/harness/random.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "cpu/parallel_for.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::harness {
namespace {

/// Elements are drawn from a table, which is far quicker than computing each of billions.
constexpr std::size_t table_size = 1U << 14U;

/// Its second half is the first negated, so the mean is exactly 0.
std::vector<std::byte> make_table(DType dtype, Values values) {
  const auto uniform = [](std::uint64_t seed, std::size_t i) {
    return static_cast<double>((random_bits(seed, i) >> 11U) + 1) * 0x1p-53;
  };
  std::vector<std::byte> table(table_size * size_of(dtype));
  for (std::size_t i = 0; i < table_size / 2; ++i) {
    const double normal = std::sqrt(-2 * std::log(uniform(1, i))) * std::cos(2 * std::numbers::pi * uniform(2, i));
    const float value = values == Values::normal ? static_cast<float>(normal) * (dtype == DType::i8 ? 64.0F : 1.0F)
                                                 : static_cast<float>(i % 5) - 2;
    detail::store_element(&table[i * size_of(dtype)], dtype, value);
    detail::store_element(&table[(i + table_size / 2) * size_of(dtype)], dtype, 0 - value);
  }
  return table;
}

template <std::size_t Bytes>
void draw(std::byte* to, Range range, const std::byte* table, std::uint64_t seed) {
  for (std::int64_t i = range.begin; i < range.end; ++i) {
    std::memcpy(to + i * Bytes, table + random_bits(seed, i) % table_size * Bytes, Bytes);
  }
}

}  // namespace

std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  // SplitMix64's constants.
  std::uint64_t bits = seed * 0xD1342543DE82EF95U + (index + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ bits >> 30U) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ bits >> 27U) * 0x94D049BB133111EBU;
  return bits ^ bits >> 31U;
}

Array random_array(DType dtype, const Dims& sizes, Values values, std::uint64_t seed) {
  Array array(Device::cpu(), dtype, sizes);
  const std::vector<std::byte> table = make_table(dtype, values);
  const auto count = static_cast<std::int64_t>(array.bytes() / size_of(dtype));
  constexpr std::int64_t run = 1 << 20;
  detail::cpu::parallel_for(detail::ceil_div(count, run), host_threads(), [&](std::int64_t index) {
    std::array{draw<1>, draw<2>, draw<4>}.at(size_of(dtype) / 2)(static_cast<std::byte*>(array.view().data),
                                                                 {index * run, std::min(count, (index + 1) * run)},
                                                                 table.data(), seed);
  });
  return array;
}

}  // namespace tileweft::harness
