#include <bit>
#include <cmath>
#include <limits>

#include "tests/instructions/probe.hpp"
#include "tileweft/detail/ptx/math.hpp"

namespace tileweft::test {
namespace {

/// Thread i reads word i, and writes the four functions of it.
struct Functions : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    float* own = reinterpret_cast<float*>(params.words) + ptx::thread_index();
    const float value = *own;
    for (const float result :
         {ptx::exp2(value), ptx::log2(std::abs(value)), ptx::reciprocal(value), ptx::tanh(value)}) {
      *own = result;
      own += threads;
    }
  }
};

TEST_F(Instruction, Exp2Log2ReciprocalAndTanh) {
  const auto input = [](int i) {
    return i == 0 ? -std::numeric_limits<float>::infinity() : std::pow(-1.2F, static_cast<float>(i - 40));
  };
  const Words words = probe<Functions>(table(256, [&](int i) { return std::bit_cast<std::uint32_t>(input(i % 64)); }));
  const auto result = [&](int function, int i) { return std::bit_cast<float>(words[function * 64 + i]); };
  EXPECT_EQ(result(0, 0), 0);
  EXPECT_EQ(result(3, 0), -1);
  for (int i = 1; i < 64; ++i) {
    const double x = input(i);
    EXPECT_NEAR(result(0, i) / std::exp2(x), 1, 0x1p-21);
    EXPECT_NEAR(result(1, i), std::log2(std::abs(x)), 0x1p-19);
    EXPECT_NEAR(result(2, i) * x, 1, 0x1p-22);
    EXPECT_NEAR(result(3, i) / std::tanh(x), 1, 0x1p-11);
  }
}

struct Max3 : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int lane = ptx::lane_index();
    params.words[lane] = ptx::max3(lane - 20, 10 - lane, -2) + 2;
  }
};

TEST_F(Instruction, Max3) {
  EXPECT_EQ(probe<Max3>(Words(32)), table(32, [](int i) { return std::max({i - 18, 12 - i, 0}); }));
}

}  // namespace
}  // namespace tileweft::test
