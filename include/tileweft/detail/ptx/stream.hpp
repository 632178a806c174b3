#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Loads from global memory with an evict-first hint. A stream of such loads leaves the rest of L2 alone.
TILEWEFT_DEVICE Vector load_once(const Vector& global) {
  Vector vector;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.words[0]), "=r"(vector.words[1]), "=r"(vector.words[2]), "=r"(vector.words[3])
               : "l"(&global)
               : "memory");
  return vector;
}

}  // namespace tileweft::detail::ptx
