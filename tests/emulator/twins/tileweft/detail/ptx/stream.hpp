#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE Vector load_once(const Vector& global) { return global; }

}  // namespace tileweft::detail::ptx
