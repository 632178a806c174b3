#pragma once

#include <memory>

#include "runtime/driver/driver.hpp"

// Freeing GPU memory waits for every kernel on that GPU. Among ranks that are threads, one of those kernels may be
// waiting for a call that the freeing thread has yet to make. So while such ranks exist, the library keeps the memory
// that it would free, until a moment when no call is half made.

namespace tileweft::detail {

/// `memory`, which is kept instead of freed if it is dropped while frees are deferred.
driver::Memory with_deferred_free(driver::Memory memory);

/// Defers frees for as long as the result lives. When no such result is left, all kept memory is freed.
std::shared_ptr<void> defer_frees();

/// Frees the kept memory now. Returns whether there was any.
bool free_deferred();

}  // namespace tileweft::detail
