#pragma once

#include "sampling/params.hpp"

namespace tileweft::detail::sampling {

/// One row's token. It sorts, and sums in fp64, so it is also the reference for the kernel.
int sample_on_cpu(const SampleParams& params, int row);

}  // namespace tileweft::detail::sampling
