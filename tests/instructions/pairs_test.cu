#include "runtime/numbers.hpp"
#include "tests/instructions/probe.hpp"
#include "tileweft/detail/ptx/pairs.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::test {
namespace {

/// Each thread reads three words, and writes five over its own and the next two.
struct Pairs : Probe<1024> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    std::uint32_t* own = params.words + 5L * ptx::thread_index();
    const std::array<std::uint32_t, 3> in{own[0], own[1], own[2]};
    own[0] = ptx::fma<Half::f16>(in[0], in[1], in[2]);
    own[1] = ptx::fma<Half::bf16>(in[0], in[1], in[2]);
    own[2] = ptx::multiply_clamped(in[0], in[1]);
    own[3] = ptx::mask_and_set(in[0], in[1], in[2]);
    own[4] = ptx::twice<0>(in[0]) ^ ptx::twice<1>(in[1]);
  }
};

TEST_F(Instruction, ArithmeticOnPairsRoundsOnceAndKeepsSubnormals) {
  // Factors near 1, or a subnormal first factor and a large second one.
  const Words in = table(5 * Pairs::threads, [](int i) {
    const auto bits = static_cast<std::uint32_t>(harness::random_bits(0, i));
    if (i / 5 % 2 == 0 || i % 5 == 2) return (bits & 0x87FF'87FFU) | 0x3800'3800U;
    return i % 5 == 0 ? bits & 0x00FF'00FFU : (bits & 0x83FF'83FFU) | 0x7800'7800U;
  });
  const Words out = probe<Pairs>(in);
  for (std::size_t i = 0; i < in.size(); i += 5) {
    for (const unsigned shift : {0U, 16U}) {
      const auto f16 = [&](std::uint32_t pair) { return from_f16(pair >> shift); };
      const auto bf16 = [&](std::uint32_t pair) { return from_bf16(pair >> shift); };
      ASSERT_EQ(f16(out[i]), fused(f16(in[i]), f16(in[i + 1]), f16(in[i + 2]), DType::f16));
      ASSERT_EQ(bf16(out[i + 1]), fused(bf16(in[i]), bf16(in[i + 1]), bf16(in[i + 2]), DType::bf16));
      ASSERT_EQ(f16(out[i + 2]), rounded(std::clamp(f16(in[i]) * f16(in[i + 1]), 0.0F, 1.0F), DType::f16));
    }
    ASSERT_EQ(out[i + 3], (in[i] & in[i + 1]) | in[i + 2]);
    ASSERT_EQ(out[i + 4], ((in[i] & 0xFFFFU) ^ in[i + 1] >> 16U) * 0x10001U);
  }
}

}  // namespace
}  // namespace tileweft::test
