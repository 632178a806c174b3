#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// An optimisation barrier: returns `value`, but hides it from the compiler. Code that uses the result is then not
/// hoisted out of a loop, where it would fill registers, and code that computes `value` is not delayed.
TILEWEFT_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Hides how a 64-bit value was put together, so that adding to it stays one 64-bit addition. It may be hoisted.
TILEWEFT_DEVICE std::uint64_t as_one_word(std::uint64_t value) {
  asm("" : "+l"(value));
  return value;
}

/// `place + bytes`, by two additions. The compiler would turn a run of such steps into wide multiplications, which
/// stall Hopper's tensor cores.
template <class Byte>
TILEWEFT_DEVICE Byte* advance(Byte* place, std::int64_t bytes) {
  asm("{ .reg .u32 low, high, low_bytes, high_bytes; mov.b64 {low, high}, %0; mov.b64 {low_bytes, high_bytes}, %1;"
      "  add.cc.u32 low, low, low_bytes; addc.u32 high, high, high_bytes; mov.b64 %0, {low, high}; }"
      : "+l"(place)
      : "l"(bytes));
  return place;
}

}  // namespace tileweft::detail::ptx
