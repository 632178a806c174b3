#include "tests/support/devices.hpp"

#include <cstdlib>
#include <string_view>

#include "runtime/device.hpp"

namespace tileweft::test {

void need_gpu(Tier least) {
  try {
    detail::require_usable("this test", Device::cuda());
  } catch (const Error& error) {
    const char* required = std::getenv("TILEWEFT_REQUIRE_GPU");  // NOLINT(concurrency-mt-unsafe): no test has begun.
    if (required != nullptr && std::string_view(required) == "1") FAIL() << error.what();
    GTEST_SKIP() << error.what();
  }
  if (gpu_tier() < least) GTEST_SKIP() << "it needs the tier " << name_of(least);
}

Tier gpu_tier() {
  const bool has_gpu = detail::driver::gpu_count() > 0 && detail::is_supported(detail::driver::gpu_info(0));
  return has_gpu ? detail::model_of(0).tier : Tier::sm90;
}

bool gpu_is_emulated() { return detail::driver::gpu_count() > 0 && detail::driver::gpu_info(0).name == "emulator"; }

std::string device_label(const testing::TestParamInfo<DeviceKind>& info) {
  return info.param == DeviceKind::cpu ? "cpu" : "gpu";
}

}  // namespace tileweft::test
