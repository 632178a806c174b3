#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Atomic additions to global memory, word by word, that order nothing and return nothing.

namespace tileweft::detail::ptx {

/// Subnormals count as zero.
TILEWEFT_DEVICE void add_floats(Vector& to, const Vector& terms) {
#if TILEWEFT_ARCHITECTURE >= 90
  asm volatile("red.relaxed.sys.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&to),
               "f"(__uint_as_float(terms.words[0])), "f"(__uint_as_float(terms.words[1])),
               "f"(__uint_as_float(terms.words[2])), "f"(__uint_as_float(terms.words[3]))
               : "memory");
#else
  TILEWEFT_UNROLL
  for (int i = 0; i < 4; ++i) {
    asm volatile("red.relaxed.sys.global.add.f32 [%0], %1;" ::"l"(&to.words[i]), "f"(__uint_as_float(terms.words[i]))
                 : "memory");
  }
#endif
}

TILEWEFT_DEVICE void add_integers(Vector& to, const Vector& terms) {
  asm volatile(
      "red.relaxed.sys.global.add.u32 [%0], %1; red.relaxed.sys.global.add.u32 [%0+4], %2;"
      "red.relaxed.sys.global.add.u32 [%0+8], %3; red.relaxed.sys.global.add.u32 [%0+12], %4;" ::"l"(&to),
      "r"(terms.words[0]), "r"(terms.words[1]), "r"(terms.words[2]), "r"(terms.words[3])
      : "memory");
}

}  // namespace tileweft::detail::ptx
