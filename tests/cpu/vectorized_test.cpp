#include "cpu/vectorized.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace tileweft::detail::cpu {
namespace {

/// Everything that the functions compute, on numbers that start `offset` floats into their memory.
std::vector<float> results_at(int offset, int rows, int columns, int depth) {
  constexpr std::ptrdiff_t part = 2048;
  std::vector<float> memory(offset + 3 * part);
  float* numbers = memory.data() + offset;
  for (int i = 0; i < 3 * part; ++i) numbers[i] = std::sin(static_cast<float>(i));
  multiply_add(numbers, numbers + part, numbers + 2 * part, rows, columns, depth);
  combine_rows(numbers, numbers + part, numbers + 2 * part, rows, columns, depth);
  numbers[part] = exponentiate(numbers, rows * depth, 1, 3);
  return {numbers, numbers + 3 * part};
}

TEST(Vectorized, GivesTheSameBitsAtAnyAddress) {
  for (const int rows : {1, 2, 9, 37}) {
    for (const int columns : {1, 9, 41}) {
      for (const int depth : {1, 7, 43}) {
        const std::vector<float> first = results_at(0, rows, columns, depth);
        for (int offset = 1; offset < 8; ++offset)
          ASSERT_TRUE(results_at(offset, rows, columns, depth) == first) << rows << " x " << columns << " x " << depth;
      }
    }
  }
}

}  // namespace
}  // namespace tileweft::detail::cpu
