#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// The same value, which the compiler now takes for a new one. What follows from it is then not hoisted out of a loop,
/// where it would fill registers, and what leads to it is not put off.
TILEWEFT_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace tileweft::detail::ptx
