#pragma once

#include "gemm/grouped/choice.hpp"

// Launches the grouped kernels, on operands that they can load.

namespace tileweft::detail::grouped {

/// These two return the product's handover, completed.
Handover launch_dense(const Queue& queue, const GroupedProblem& problem, const GroupList& list, const Load& load);
Handover launch_packed(const Queue& queue, const GroupedProblem& problem, const quant::PackedLayout& packed,
                       const GroupList& list, const Load& load);

void launch_wgrad(const Queue& queue, const WgradProblem& problem, const GroupList& list);

}  // namespace tileweft::detail::grouped
