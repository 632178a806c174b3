#pragma once

#include "runtime/matrix.hpp"

// Neither test ever misses an overlap. They tell rectangular slices of one array apart, but with stranger strides
// may report an overlap that is not there.

namespace tileweft::detail {

/// Whether two elements of `stack` may share memory.
bool may_overlap_itself(const Stack& stack);

/// Whether an element of `first` may share memory with one of `second`.
bool may_overlap(const Stack& first, const Stack& second);

}  // namespace tileweft::detail
