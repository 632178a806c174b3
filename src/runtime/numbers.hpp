#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tileweft/tensor.hpp"

// Single elements on the host. Rounding is to nearest even, as on the GPU. An i32 is loaded and stored as the
// bits of a float.

namespace tileweft::detail {

inline float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

inline float from_f16(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | magnitude << 13U);
  if (magnitude >= 0x0400U) return std::bit_cast<float>(sign | ((magnitude << 13U) + (112U << 23U)));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

inline std::uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7FFF;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

inline std::uint16_t to_f16(float value) {
  if (std::isnan(value)) return 0x7FFF;
  const std::uint32_t sign = std::signbit(value) ? 0x8000U : 0U;
  const float magnitude = std::abs(value);
  if (magnitude >= 65520.0F) return static_cast<std::uint16_t>(sign | 0x7C00U);
  if (magnitude < 0x1p-14F) {
    // Floats near one half are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    return static_cast<std::uint16_t>(sign | (std::bit_cast<std::uint32_t>(magnitude + 0.5F) & 0x7FFU));
  }
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude) - (112U << 23U);
  return static_cast<std::uint16_t>(sign | (bits + 0xFFFU + (bits >> 13U & 1U)) >> 13U);
}

inline float to_tf32(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::bit_cast<float>((std::isnan(value) ? bits | 0x400000U : bits + 0xFFFU + (bits >> 13U & 1U)) & ~0x1FFFU);
}

inline float load_element(const std::byte* from, DType dtype) {
  if (dtype == DType::i8) return static_cast<std::int8_t>(*from);
  if (size_of(dtype) == 4) {
    float value = 0;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, from, sizeof bits);
  return dtype == DType::f16 ? from_f16(bits) : from_bf16(bits);
}

inline void store_element(std::byte* to, DType dtype, float value) {
  if (dtype == DType::i8) {
    *to = static_cast<std::byte>(std::isnan(value) ? -1 : std::lrint(std::clamp(value, -128.0F, 127.0F)));
    return;
  }
  if (size_of(dtype) == 4) {
    std::memcpy(to, &value, sizeof value);
    return;
  }
  const std::uint16_t bits = dtype == DType::f16 ? to_f16(value) : to_bf16(value);
  std::memcpy(to, &bits, sizeof bits);
}

/// The nearest value that `dtype` can hold.
inline float rounded(float value, DType dtype) {
  if (dtype == DType::f32) return value;
  return dtype == DType::f16 ? from_f16(to_f16(value)) : from_bf16(to_bf16(value));
}

/// a * b + c for values of a 16-bit type, rounded to it once.
inline float fused(float a, float b, float c, DType dtype) {
  const double exact = double{a} * b + c;
  auto near = static_cast<float>(exact);
  // An inexact float is made odd, so that it cannot pass for a tie.
  if (near != exact && std::bit_cast<std::uint32_t>(near) % 2 == 0)
    near = std::nextafter(near, exact < near ? -HUGE_VALF : HUGE_VALF);
  return rounded(near, dtype);
}

}  // namespace tileweft::detail
