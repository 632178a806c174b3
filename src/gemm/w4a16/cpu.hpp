#pragma once

#include "gemm/w4a16/problem.hpp"

namespace tileweft::detail::w4a16 {

void w4a16_on_cpu(const W4Problem& problem, int threads);

}  // namespace tileweft::detail::w4a16
