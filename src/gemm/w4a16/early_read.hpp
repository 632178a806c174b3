#pragma once

#include "gemm/w4a16/problem.hpp"
#include "runtime/device.hpp"

// Under PDL, a 4-bit kernel starts while the previous kernel is still running. Filling its ring with weights at once
// saves up to 4 microseconds on an H200, but is wrong if earlier work is still writing them.
//
// It is safe in one case that the host can prove: in a graph, straight after another 4-bit kernel whose output lies
// elsewhere. That kernel lets the next one start only once all the work before it has ended.

namespace tileweft::detail::w4a16 {

/// Whether a call that is enqueued now may read its weights before the previous kernel has ended.
bool may_read_early(const Queue& queue, const W4Problem& problem);

/// To be called straight after each launch of a 4-bit kernel.
void note_launch(const Queue& queue, const W4Problem& problem);

}  // namespace tileweft::detail::w4a16
