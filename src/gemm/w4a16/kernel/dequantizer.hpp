#pragma once

#include "tileweft/detail/ptx/convert.hpp"
#include "tileweft/detail/ptx/pairs.hpp"

namespace tileweft::detail::w4a16 {

/// The weight that a 1 in a fragment stands for. The epilogue folds this factor into alpha.
constexpr float weight_unit(Half type) { return type == Half::f16 ? 1 : 0x1p22F; }

/// The pair (2^low, 2^high).
template <Half Type>
constexpr std::uint32_t power(int low, int high) {
  return Type == Half::f16 ? (low + 15) << 10 | (high + 15) << 26 : (low + 127) << 7 | (high + 127) << 23;
}

template <Half From, Half To>
TILEWEFT_DEVICE std::uint32_t converted(std::uint32_t pair) {
  return ptx::pack<To>(ptx::widen<From>(static_cast<std::uint16_t>(pair)),
                       ptx::widen<From>(static_cast<std::uint16_t>(pair >> 16U)));
}

/// Dequantises a lane's words of codes into MMA fragments, for one scale group of the lane's two outputs. Every data
/// member is a pair of 16-bit floats, one for each output. `reference_weights` is the same arithmetic in plain numbers.
///
/// Codes are masked out of a word and read as floats without moving them. In f16, with the bits of 1024 set, the first
/// output's code q reads as 1024 + q and the second's as 1024 + 16 q. bf16 has too few mantissa bits for that, but
/// values in its lowest 8 bits are evenly spaced, in steps of 2^-133. Either way, one exact fma gives q minus the whole
/// part of the zero point. A second fma applies the scale and subtracts the zero point's fraction: 13 instructions for
/// 8 weights. In bf16 with the symmetric zero point of 8, one fma does both, since 8 * scale is exact.
template <Half Type, bool Zeros>
class Dequantizer {
 public:
  Dequantizer() = default;

  /// If `converts`, the scales are of the other 16-bit type. The zero points are f16.
  TILEWEFT_DEVICE Dequantizer(std::uint32_t scales, bool converts, std::uint32_t zeros) {
    if (converts) scales = converted<is_f16 ? Half::bf16 : Half::f16, Type>(scales);
    if constexpr (is_f16) {
      scale_ = scales;
      offset_ = 0xD480'E408;  // -72 and -1032
    } else if constexpr (Zeros) {
      scale_ = times(scales, power<Type>(-16, -16));
    } else {
      scale_ = times(scales, power<Type>(111, 107));
      offset_ = times(scales, power<Type>(-19, -19) | signs);
    }
    if constexpr (Zeros) take_zeros(zeros);
  }

  TILEWEFT_DEVICE Fragment operator()(std::uint32_t word) const {
    return {weights<0>(word), weights<1>(word), weights<0>(word >> 8U), weights<1>(word >> 8U)};
  }

  /// For a kernel that scales its sums, and not its weights. With `Zeros`, a weight is scale * `difference_unit` times
  /// the sum of its `differences` and its output's `minus_fractions`. The first is exact.
  static constexpr float difference_unit = Type == Half::f16 ? 1 : 64;
  [[nodiscard]] TILEWEFT_DEVICE Fragment differences(std::uint32_t word) const {
    return {difference<0>(word), difference<1>(word), difference<0>(word >> 8U), difference<1>(word >> 8U)};
  }
  [[nodiscard]] TILEWEFT_DEVICE std::uint32_t minus_fractions() const { return minus_fractions_; }

 private:
  static constexpr bool is_f16 = Type == Half::f16;
  static constexpr std::uint32_t signs = 0x8000'8000;

  TILEWEFT_DEVICE static std::uint32_t times(std::uint32_t a, std::uint32_t b) { return ptx::fma<Type>(a, b, 0); }

  TILEWEFT_DEVICE void take_zeros(std::uint32_t zeros) {
    constexpr Half f16 = Half::f16;
    constexpr std::uint32_t one = power<f16>(0, 0);
    // Adding 1024 rounds to a whole number, here from 0 to 16.
    const std::uint32_t biased =
        ptx::fma<f16>(ptx::multiply_clamped(zeros, power<f16>(-4, -4)), power<f16>(4, 4), power<f16>(10, 10));
    const std::uint32_t minus_fraction =
        ptx::fma<f16>(zeros, one | signs, ptx::fma<f16>(biased, one, power<f16>(10, 10) | signs));
    if constexpr (is_f16) {
      offset_ = ptx::fma<f16>(biased, one | signs, 0x6380'0000);  // 960 and 0
      minus_fractions_ = minus_fraction;
    } else {  // Differences from the zero point are in 64ths.
      offset_ = times(biased & 0x001F'001FU, power<Type>(127, 127) | signs);
      minus_fractions_ = times(converted<f16, Type>(minus_fraction), power<Type>(-6, -6));
    }
    remainder_ = times(minus_fractions_, scale_);
  }

  template <int Output>
  TILEWEFT_DEVICE static std::uint32_t codes(std::uint32_t word) {
    return ptx::mask_and_set(word, 0x000F'000FU << (4 * Output), is_f16 ? power<Half::f16>(10, 10) : 0);
  }

  template <int Output>
  [[nodiscard]] TILEWEFT_DEVICE std::uint32_t difference(std::uint32_t word) const {
    constexpr int exponent = (is_f16 ? 0 : 127) - 4 * Output;
    return ptx::fma<Type>(codes<Output>(word), power<Type>(exponent, exponent), ptx::twice<Output>(offset_));
  }

  template <int Output>
  [[nodiscard]] TILEWEFT_DEVICE std::uint32_t weights(std::uint32_t word) const {
    const std::uint32_t scale = ptx::twice<Output>(scale_);
    if (!is_f16 && !Zeros) return ptx::fma<Type>(codes<Output>(word), scale, ptx::twice<Output>(offset_));
    return ptx::fma<Type>(difference<Output>(word), scale, ptx::twice<Output>(remainder_));
  }

  std::uint32_t scale_ = 0;
  std::uint32_t offset_ = 0;
  std::uint32_t minus_fractions_ = 0;
  std::uint32_t remainder_ = 0;
};

/// The same for codes of E2M1: a sign, two bits of exponent and one of mantissa. Moved to the ends of a 16-bit float's
/// sign, exponent and mantissa, those bits read as the code's value times 2^-14 in f16, and 2^-126 in bf16.
template <Half Type>
class E2m1Dequantizer {
 public:
  E2m1Dequantizer() = default;

  TILEWEFT_DEVICE E2m1Dequantizer(std::uint32_t scales, bool converts, std::uint32_t /*zeros*/)
      : scale_(converts ? converted<is_f16 ? Half::bf16 : Half::f16, Type>(scales) : scales) {
    if constexpr (!is_f16) scale_ = ptx::fma<Type>(scale_, power<Type>(104, 104), 0);
  }

  TILEWEFT_DEVICE Fragment operator()(std::uint32_t word) const {
    return {weights<0>(word), weights<1>(word), weights<0>(word >> 8U), weights<1>(word >> 8U)};
  }

 private:
  static constexpr bool is_f16 = Type == Half::f16;

  template <int Output>
  [[nodiscard]] TILEWEFT_DEVICE std::uint32_t weights(std::uint32_t word) const {
    constexpr unsigned place = 4 * Output;
    std::uint32_t values = 0;
    if constexpr (is_f16) {
      values = (word << (9 - place) & 0x0E00'0E00U) | (word << (12 - place) & 0x8000'8000U);
      values = ptx::fma<Type>(values, power<Type>(14, 14), 0);
    } else {  // One multiplication makes both of the shifted copies, which do not overlap.
      values = (word & 0x000F'000FU << place) * (0x1040U >> place) & 0x81C0'81C0U;
    }
    return ptx::fma<Type>(values, ptx::twice<Output>(scale_), 0);
  }

  std::uint32_t scale_ = 0;
};

}  // namespace tileweft::detail::w4a16
