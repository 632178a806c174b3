#pragma once

#include "tileweft/detail/ptx/kernel.hpp"
#include "tileweft/detail/segment.hpp"

// Each of a packet's two 64-bit words arrives atomically over any link, but the two may arrive separately.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE void store_packet(Packet& global, const Packet& value) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(&global), "l"(value.words[0]), "l"(value.words[1])
               : "memory");
}

TILEWEFT_DEVICE Packet load_packet(const Packet& global) {
  Packet value{};
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.words[0]), "=l"(value.words[1])
               : "l"(&global)
               : "memory");
  return value;
}

}  // namespace tileweft::detail::ptx
