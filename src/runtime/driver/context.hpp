#pragma once

#include <utility>

struct CUctx_st;

// A CUDA call runs in its thread's current *context*. If there is none, the runtime creates that of GPU 0, which takes
// hundreds of megabytes there, and fails if another process has that GPU to itself. So every call that needs a context,
// even one that only frees something, is made under an `OnGpu`.

namespace tileweft::detail::driver {

using Context = CUctx_st*;

/// Null if the thread has none.
Context current_context();
void make_current(Context context) noexcept;
/// The GPU of the current context, which must exist.
int current_gpu();
/// The context that libraries on the CUDA runtime share. The first call creates it.
Context primary_context(int gpu);

/// Makes a GPU current for a scope. It then restores the thread's context, or its lack of one.
class OnGpu {
 public:
  explicit OnGpu(int gpu) : previous_(current_context()), switches_(previous_ == nullptr || current_gpu() != gpu) {
    if (switches_) make_current(primary_context(gpu));
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() {
    if (switches_) make_current(previous_);
  }

 private:
  Context previous_;
  bool switches_;
};

/// A deleter that calls `release` on a GPU. It may run after CUDA has shut down, when nothing is left to release.
template <class Release>
auto releasing_on(int gpu, Release release) {
  return [gpu, release = std::move(release)](auto* handle) noexcept {
    try {
      const OnGpu on(gpu);
      release(handle);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  };
}

}  // namespace tileweft::detail::driver
