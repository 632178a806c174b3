#pragma once

namespace tileweft::detail::ptx {

inline int opaque(int value) { return value; }

}  // namespace tileweft::detail::ptx
