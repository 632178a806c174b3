#pragma once

#include "tileweft/detail/ptx/math.hpp"

namespace tileweft::detail::ptx {

/// Within 2 ulp.
TILEWEFT_ANYWHERE float reciprocal_sqrt(float value) {
#ifdef __CUDA_ARCH__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / std::sqrt(value);
#endif
}

}  // namespace tileweft::detail::ptx
