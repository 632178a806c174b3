#pragma once

#include "attention/rotary/setting.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/device.hpp"
#include "tileweft/rotary.hpp"

namespace tileweft::detail::attention {

/// Checks the shapes and types of `q` and `k`, whose memory the caller records, and all of `rotary`. The result has no
/// sources or targets yet.
RotateParams check_rotary(Arguments& arguments, const ConstTensor& q, const ConstTensor& k, const Rotary& rotary);

/// On any device.
void run_rotate(const Queue& queue, const RotateParams& params, DType dtype);

}  // namespace tileweft::detail::attention
