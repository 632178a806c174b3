#include "runtime/numbers.hpp"

#include <gtest/gtest.h>

#include "cpu/vectorized.hpp"

namespace tileweft::detail {
namespace {

TEST(Numbers, KnownValues) {
  EXPECT_EQ(from_f16(0x3C00), 1);
  EXPECT_EQ(from_f16(0xFBFF), -65504);
  EXPECT_EQ(from_f16(0x0001), 0x1p-24F);
  EXPECT_EQ(from_bf16(0xC040), -3);
  EXPECT_EQ(to_f16(65519.0F), 0x7BFF);
  EXPECT_EQ(to_f16(65520.0F), 0x7C00);
  EXPECT_TRUE(std::isnan(rounded(NAN, DType::f16)) && std::isnan(rounded(NAN, DType::bf16)));
}

/// Walks every pair of neighbouring finite values.
void expect_nearest_even(float (*widen)(std::uint16_t), std::uint16_t (*narrow)(float), std::uint16_t largest) {
  for (std::uint16_t bits = 0; bits < largest; ++bits) {
    const float middle = widen(bits) / 2 + widen(bits + 1) / 2;
    ASSERT_EQ(narrow(widen(bits)), bits);
    ASSERT_EQ(narrow(-widen(bits)), bits + 0x8000);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), bits + 1);
  }
}

TEST(Numbers, RoundToNearestEven) {
  expect_nearest_even(from_f16, to_f16, 0x7BFF);
  expect_nearest_even(from_bf16, to_bf16, 0x7F7F);
}

TEST(Numbers, WidenAsEigenDoes) {
  for (std::uint16_t bits = 0; bits <= 0x7C00; ++bits) {
    float wide = 0;
    cpu::widen_f16(&bits, &wide, 1);
    ASSERT_EQ(from_f16(bits), wide);
  }
}

}  // namespace
}  // namespace tileweft::detail
