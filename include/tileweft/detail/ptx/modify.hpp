#pragma once

#include "tileweft/detail/change.hpp"
#include "tileweft/detail/ptx/convert.hpp"

namespace tileweft::detail::ptx {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are pieces of assembly.
#define TILEWEFT_SCOPED(before, after, ...)                                      \
  if constexpr (S == Scope::block) asm volatile(before "cta" after __VA_ARGS__); \
  if constexpr (S == Scope::gpu) asm volatile(before "gpu" after __VA_ARGS__);   \
  if constexpr (S == Scope::system) asm volatile(before "sys" after __VA_ARGS__)

/// Releases before a relaxed atomic, and acquires after one.
template <Scope S>
TILEWEFT_DEVICE void fence() {
  TILEWEFT_SCOPED("fence.acq_rel.", ";", :: : "memory");
}

template <Change Kind, Scope S, class Bits>
struct Modify;

#define TILEWEFT_MODIFY(kind, Bits, instruction, letter)                                                          \
  template <Scope S>                                                                                              \
  struct Modify<Change::kind, S, Bits> {                                                                          \
    TILEWEFT_DEVICE static Bits run(Bits& word, Bits value, Bits expected) {                                      \
      Bits old = 0;                                                                                               \
      TILEWEFT_SCOPED("atom.relaxed.", ".global." instruction ";", : "=" letter(old) : "l"(&word), letter(value), \
                      letter(expected) : "memory");                                                               \
      return old;                                                                                                 \
    }                                                                                                             \
  };
#define TILEWEFT_MODIFY_WORDS(kind, operation, operands)                        \
  TILEWEFT_MODIFY(kind, std::uint32_t, operation "32 %0, [%1], " operands, "r") \
  TILEWEFT_MODIFY(kind, std::uint64_t, operation "64 %0, [%1], " operands, "l")

TILEWEFT_MODIFY(add_f16, std::uint16_t, "add.noftz.f16 %0, [%1], %2", "h")
#if TILEWEFT_ARCHITECTURE >= 90
TILEWEFT_MODIFY(add_bf16, std::uint16_t, "add.noftz.bf16 %0, [%1], %2", "h")
#else
TILEWEFT_MODIFY(compare_and_swap, std::uint16_t, "cas.b16 %0, [%1], %3, %2", "h")

template <Scope S>
struct Modify<Change::add_bf16, S, std::uint16_t> {
  TILEWEFT_DEVICE static std::uint16_t run(std::uint16_t& word, std::uint16_t value, std::uint16_t expected) {
    while (true) {
      const auto sum =
          static_cast<std::uint16_t>(pack<Half::bf16>(widen<Half::bf16>(expected) + widen<Half::bf16>(value), 0));
      const std::uint16_t old = Modify<Change::compare_and_swap, S, std::uint16_t>::run(word, sum, expected);
      if (old == expected) return old;
      expected = old;
    }
  }
};

#endif
TILEWEFT_MODIFY(add_f32, std::uint32_t, "add.f32 %0, [%1], %2", "r")
TILEWEFT_MODIFY_WORDS(add, "add.u", "%2")
TILEWEFT_MODIFY_WORDS(exchange, "exch.b", "%2")
TILEWEFT_MODIFY_WORDS(compare_and_swap, "cas.b", "%3, %2")
TILEWEFT_MODIFY_WORDS(bit_and, "and.b", "%2")
TILEWEFT_MODIFY_WORDS(bit_or, "or.b", "%2")
TILEWEFT_MODIFY_WORDS(bit_xor, "xor.b", "%2")
TILEWEFT_MODIFY_WORDS(min, "min.u", "%2")
TILEWEFT_MODIFY_WORDS(max, "max.u", "%2")
TILEWEFT_MODIFY_WORDS(signed_min, "min.s", "%2")
TILEWEFT_MODIFY_WORDS(signed_max, "max.s", "%2")
// NOLINTEND(bugprone-macro-parentheses)

#undef TILEWEFT_MODIFY_WORDS
#undef TILEWEFT_MODIFY
#undef TILEWEFT_SCOPED

/// A relaxed atomic on global memory. Returns the old bits. Only a compare-and-swap looks at `expected`.
template <Change Kind, Scope S, class Bits>
TILEWEFT_DEVICE Bits modify(Bits& word, Bits value, Bits expected) {
  return Modify<Kind, S, Bits>::run(word, value, expected);
}

}  // namespace tileweft::detail::ptx
