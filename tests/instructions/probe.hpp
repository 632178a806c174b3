#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <vector>

#include "kernels/describe.hpp"
#include "runtime/memory.hpp"
#include "tests/support/devices.hpp"
#include "tileweft/detail/ptx/thread.hpp"

// A probe is a kernel that tries one instruction and writes down what it saw. The same source and the same
// expectations serve the GPU and the emulator, which keeps the emulator honest.

namespace tileweft::test {

using namespace detail;
using Words = std::vector<std::uint32_t>;

/// Probes are compiled for Hopper, which has the instructions of every tier.
class Instruction : public OnGpuFrom<Tier::sm70> {
 protected:
  void SetUp() override {
    OnGpuFrom::SetUp();
    if (!IsSkipped() && !HasFailure() && driver::gpu_info(0).architecture != 90) GTEST_SKIP() << "it needs Hopper";
  }
};

struct ProbeParams {
  TensorMap map{};
  Coordinates at{};
  std::uint32_t* words = nullptr;
};

template <int Threads, int ClusterBlocks = 1>
struct Probe {
  using Params = ProbeParams;
  struct Shared {};
  static constexpr int threads = Threads;
  static constexpr int blocks_per_sm = 1;
  static constexpr int cluster_blocks = ClusterBlocks;
  /// 0 is one ordinary launch.
  static constexpr int dependent_launches = 0;
};

/// Runs a probe on `words`, and returns what they have become. `set_up` may add to its parameters.
template <class Definition>
Words probe(Words words, int blocks = Definition::cluster_blocks,
            const std::function<void(ProbeParams&)>& set_up = {}) {
  const std::size_t bytes = words.size() * sizeof words[0];
  const Memory memory = driver::allocate(0, bytes);
  driver::copy_and_wait(0, memory.get(), words.data(), bytes, nullptr);
  ProbeParams params{.words = reinterpret_cast<std::uint32_t*>(memory.get())};
  if (set_up) set_up(params);
  const Kernel kernel = describe<Definition>("probe");
  driver::load_kernel(0, kernel);
  for (int launch = 0; launch < std::max(int{Definition::dependent_launches}, 1); ++launch) {
    driver::launch(0, kernel, {blocks, Definition::cluster_blocks, Definition::dependent_launches > 0}, &params,
                   nullptr);
  }
  driver::copy_and_wait(0, words.data(), memory.get(), bytes, nullptr);
  return words;
}

/// `word(0)` to `word(count - 1)`.
template <class Function>
Words table(int count, const Function& word) {
  Words words(count);
  for (int i = 0; i < count; ++i) words[i] = word(i);
  return words;
}

}  // namespace tileweft::test
