#pragma once

#include <gtest/gtest.h>

#include <string>

#include "runtime/driver/tier.hpp"
#include "tileweft/world.hpp"

namespace tileweft::test {

using detail::Tier;

inline constexpr WorldOptions small_heap{.heap_bytes = 1U << 20U};

/// Skips the test if there is no usable GPU, or fails it if TILEWEFT_REQUIRE_GPU is 1. It also skips it if the GPU's
/// tier is below `least`.
void need_gpu(Tier least = Tier::sm80);

/// That of the GPU, or Hopper's if there is none.
Tier gpu_tier();

/// Whether the GPU is the emulator, which is far slower.
bool gpu_is_emulated();

template <Tier Least>
class OnGpuFrom : public testing::Test {
 protected:
  static constexpr Device gpu = Device::cuda();
  void SetUp() override { need_gpu(Least); }
};
using OnGpu = OnGpuFrom<Tier::sm80>;

/// A test that is written once and runs on each back end.
template <Tier Least>
class OnEachDeviceFrom : public testing::TestWithParam<DeviceKind> {
 protected:
  static Device device() { return {.kind = GetParam()}; }
  void SetUp() override {
    if (device().is_cuda()) need_gpu(Least);
  }
};
using OnEachDevice = OnEachDeviceFrom<Tier::sm80>;

std::string device_label(const testing::TestParamInfo<DeviceKind>& info);

}  // namespace tileweft::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define TILEWEFT_SUITE_ON_EACH_DEVICE(Suite) TILEWEFT_SUITE_FROM_TIER(Suite, sm80)
#define TILEWEFT_SUITE_FROM_TIER(Suite, least) \
  using Suite = OnEachDeviceFrom<Tier::least>; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(DeviceKind::cpu, DeviceKind::cuda), device_label)
// NOLINTEND(bugprone-macro-parentheses)
