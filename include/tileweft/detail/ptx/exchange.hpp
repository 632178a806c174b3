#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Passing words between the blocks of one GPU: `post` is a relaxed store and `peek` a relaxed load. Each 32-bit word is
// atomic, but the vector is not.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE void post(Vector& global, const Vector& value) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(&global), "r"(value.words[0]),
               "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3])
               : "memory");
}

TILEWEFT_DEVICE Vector peek(const Vector& global) {
  Vector value{};
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.words[0]), "=r"(value.words[1]), "=r"(value.words[2]), "=r"(value.words[3])
               : "l"(&global)
               : "memory");
  return value;
}

/// A loop that polls with `peek` must call this, so that the emulator runs other threads. It emits no instruction.
TILEWEFT_DEVICE void before_peeking_again() {}

}  // namespace tileweft::detail::ptx
