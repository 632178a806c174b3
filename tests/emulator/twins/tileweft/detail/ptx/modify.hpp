#pragma once

#include <algorithm>

#include "runtime/numbers.hpp"
#include "tileweft/detail/change.hpp"
#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

template <Scope S>
void fence() {}

template <class Bits>
Bits changed(Change kind, Bits old, Bits value, Bits expected) {
  using Signed = std::make_signed_t<Bits>;
  const auto flushed = [](float number) { return std::fpclassify(number) == FP_SUBNORMAL ? 0 * number : number; };
  const auto as_float = [&](Bits bits) { return flushed(std::bit_cast<float>(static_cast<std::uint32_t>(bits))); };
  switch (kind) {
    case Change::add:
      return old + value;
    case Change::add_f16:
      return to_f16(from_f16(old) + from_f16(value));
    case Change::add_bf16:
      return to_bf16(from_bf16(old) + from_bf16(value));
    case Change::add_f32:
      return std::bit_cast<std::uint32_t>(flushed(as_float(old) + as_float(value)));
    case Change::exchange:
      return value;
    case Change::compare_and_swap:
      return old == expected ? value : old;
    case Change::bit_and:
      return old & value;
    case Change::bit_or:
      return old | value;
    case Change::bit_xor:
      return old ^ value;
    case Change::min:
      return std::min(old, value);
    case Change::max:
      return std::max(old, value);
    case Change::signed_min:
      return std::min<Signed>(old, value);
    case Change::signed_max:
      return std::max<Signed>(old, value);
  }
  return old;
}

template <Change Kind, Scope S, class Bits>
Bits modify(Bits& word, Bits value, Bits expected, Site site = Site::current()) {
  emulator::at(site);
  const Bits old = std::exchange(word, changed(Kind, word, value, expected));
  // As with loads, a poll that changes nothing must not let a signal slip in before its `pause`.
  if (old != word) {
    emulator::pollers().wake();
    emulator::yield();
  }
  return old;
}

}  // namespace tileweft::detail::ptx
