#pragma once

#include <algorithm>
#include <cmath>

#include "tileweft/detail/ptx/kernel.hpp"

// These are more exact than the hardware's.

namespace tileweft::detail::ptx {

inline float exp2(float value) { return value < -126 ? 0 : std::exp2(value); }
inline float log2(float value) { return std::log2(value); }
inline float reciprocal(float value) { return 1 / value; }
inline float tanh(float value) { return std::tanh(value); }

inline int max3(int a, int b, int c) { return std::max({a, b, c}); }

}  // namespace tileweft::detail::ptx
