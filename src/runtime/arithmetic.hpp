#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

namespace tileweft::detail {

template <class Integer>
constexpr Integer ceil_div(Integer value, std::type_identity_t<Integer> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, std::type_identity_t<Integer> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// i32 results are passed around as the bits of floats, so that only code that adds them needs to know. Overflow wraps.
constexpr float add_as_integers(float first, float second) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(first) + std::bit_cast<std::uint32_t>(second));
}

/// Divides numbers from 0 to 2^31 - 1 by a multiplication. A GPU takes over a hundred cycles for a true division.
class Divisor {
 public:
  /// 0 is taken as 1.
  constexpr explicit Divisor(int value)
      : value_(std::max(value, 1)),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value_ - 1)))),
        multiplier_(static_cast<std::uint32_t>(ceil_div(std::uint64_t{1} << shift_, value_))) {}

  [[nodiscard]] constexpr int value() const { return value_; }
  [[nodiscard]] constexpr int divide(int number) const {
    return static_cast<int>(std::uint64_t{multiplier_} * static_cast<std::uint32_t>(number) >> shift_);
  }

 private:
  int value_;
  int shift_;
  std::uint32_t multiplier_;
};

}  // namespace tileweft::detail
