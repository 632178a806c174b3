#include <array>
#include <atomic>

#include "runtime/driver/cuda.hpp"

namespace tileweft::detail::driver {

Context current_context() {
  static const auto get = TILEWEFT_FROM_DRIVER(cuCtxGetCurrent);
  Context context = nullptr;
  check(get(&context), "find the current context");
  return context;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver is there, since it has given us a context.
void make_current(Context context) noexcept {
  static const auto set = TILEWEFT_FROM_DRIVER(cuCtxSetCurrent);
  set(context);
}

int current_gpu() {
  static const auto get = from_driver<CUresult(CUdevice*)>("cuCtxGetDevice");
  CUdevice gpu = 0;
  check(get(&gpu), "find the current GPU");
  return gpu;
}

Context primary_context(int gpu) {
  static std::array<std::atomic<Context>, 256> contexts;
  Context context = contexts.at(gpu);
  if (context != nullptr) return context;
  check(TILEWEFT_FROM_DRIVER(cuDevicePrimaryCtxRetain)(&context, gpu), fmt::format("start on cuda:{}", gpu));
  return contexts.at(gpu) = context;
}

}  // namespace tileweft::detail::driver
