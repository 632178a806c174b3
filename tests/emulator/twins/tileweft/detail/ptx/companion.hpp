#pragma once

#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::ptx {

inline void run_beside_earlier_kernel(Site site = Site::current()) { wait_for_earlier_kernel(site); }

}  // namespace tileweft::detail::ptx
