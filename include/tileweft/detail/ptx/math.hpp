#pragma once

#include <algorithm>
#include <cmath>

#include "tileweft/detail/host_device.hpp"

// Functions that are one instruction each on a GPU, where they flush floats below 2^-126 to 0. The CPU back end and the
// emulator call them too, and get more exact results.

namespace tileweft::detail::ptx {

/// Within 2 ulp.
TILEWEFT_ANYWHERE float exp2(float value) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return value < -126 ? 0 : std::exp2(value);
#endif
}

/// Within 2 ulp.
TILEWEFT_ANYWHERE float reciprocal_sqrt(float value) {
#ifdef __CUDA_ARCH__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / std::sqrt(value);
#endif
}

/// Within 2^-22, or 2 ulp if that is more.
TILEWEFT_ANYWHERE float log2(float value) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return std::log2(value);
#endif
}

/// Within 1 ulp.
TILEWEFT_ANYWHERE float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / value;
#endif
}

/// Within 2^-11 of the result.
TILEWEFT_ANYWHERE float tanh(float value) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return std::tanh(value);
#endif
}

TILEWEFT_ANYWHERE int max3(int a, int b, int c) {
#ifdef __CUDA_ARCH__
  return __vimax3_s32(a, b, c);
#else
  return std::max({a, b, c});
#endif
}

}  // namespace tileweft::detail::ptx
