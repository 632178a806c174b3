#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void run_beside_earlier_kernel(Site site = Site::current());
void expect_races();

}  // namespace tileweft::detail::ptx
