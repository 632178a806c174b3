#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Functions that are one instruction each. They flush floats below 2^-126 to 0.

namespace tileweft::detail::ptx {

/// Within 2 ulp.
TILEWEFT_DEVICE float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Within 2^-22, or 2 ulp if that is more.
TILEWEFT_DEVICE float log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Within 1 ulp.
TILEWEFT_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Within 2^-11 of the result.
TILEWEFT_DEVICE float tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

TILEWEFT_DEVICE int max3(int a, int b, int c) { return __vimax3_s32(a, b, c); }

}  // namespace tileweft::detail::ptx
