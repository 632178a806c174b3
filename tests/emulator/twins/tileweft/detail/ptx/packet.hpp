#pragma once

#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/segment.hpp"

namespace tileweft::detail::ptx {

/// Other threads run between the two words.
inline void store_packet(Packet& global, const Packet& value, Site site = Site::current()) {
  for (int i = 0; i < 2; ++i) store_relaxed(global.words[i], value.words[i], site);
}

inline Packet load_packet(const Packet& global, Site site = Site::current()) {
  return {{load_relaxed(global.words[0], site), load_relaxed(global.words[1], site)}};
}

}  // namespace tileweft::detail::ptx
