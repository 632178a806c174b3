#pragma once

#include <limits>

#include "tests/support/trial.hpp"
#include "tools/harness/attention/placed_attention.hpp"
#include "tools/harness/attention/verify_attention.hpp"

namespace tileweft::test {

inline constexpr float nan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float inf = std::numeric_limits<float>::infinity();

/// An attention, placed and ready to run.
struct AttentionTrial {
  AttentionTrial(const AttentionData& data, Device device, const AttentionStorage& storage = {})
      : data(data), placed(data, device, storage) {}
  AttentionTrial(const AttentionSpec& spec, Device device, const AttentionStorage& storage = {})
      : AttentionTrial(AttentionData(spec), device, storage) {}

  /// Whether every output is right, and nothing around the outputs was written.
  [[nodiscard]] testing::AssertionResult is_right() const {
    placed.collect(data);
    const Verdict verdict = verify(data);
    if (!verdict.passed()) return testing::AssertionFailure() << placed.kernel() << ": " << verdict.text();
    if (placed.o.gaps_are_intact() && placed.lse.gaps_are_intact()) return testing::AssertionSuccess();
    return testing::AssertionFailure() << placed.kernel() << " wrote outside its outputs";
  }

  [[nodiscard]] testing::AssertionResult computes(int sm_limit = 0) const {
    placed.run({nullptr, {}, sm_limit});
    return is_right();
  }

  AttentionData data;
  PlacedAttention placed;
};

inline Array integers_on(Device device, const std::vector<int>& values) {
  return Array::copy_of({values.data(), DType::i32, Device::cpu(), {std::ssize(values)}}, device, DType::i32);
}

}  // namespace tileweft::test
