#pragma once

#include <cstdint>

namespace tileweft::detail::ptx {

inline int opaque(int value) { return value; }
inline std::uint64_t as_one_word(std::uint64_t value) { return value; }

template <class Byte>
Byte* advance(Byte* place, std::int64_t bytes) {
  return place + bytes;
}

}  // namespace tileweft::detail::ptx
