#pragma once

#include "tileweft/detail/change.hpp"
#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void fence(Scope scope, const Site& site);

template <Scope S>
void fence(Site site = Site::current()) {
  fence(S, site);
}

/// For words of 16, 32 and 64 bits.
template <class Bits>
Bits modify(Change kind, Scope scope, Bits& word, Bits value, Bits expected, const Site& site);

template <Change Kind, Scope S, class Bits>
Bits modify(Bits& word, Bits value, Bits expected, Site site = Site::current()) {
  return modify(Kind, S, word, value, expected, site);
}

}  // namespace tileweft::detail::ptx
