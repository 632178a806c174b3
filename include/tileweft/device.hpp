#pragma once

// The device API: remote memory for your own kernels. Link the CMake target `tileweft::device`.

#include "tileweft/device/atomics.hpp"
#include "tileweft/device/signals.hpp"
#include "tileweft/device/transfer.hpp"
