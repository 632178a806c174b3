#include <bit>

#include "kernels/tile/shared_tile.hpp"
#include "tests/instructions/probe.hpp"
#include "tileweft/detail/ptx/convert.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

namespace tileweft::test {
namespace {

/// Small integers in no regular pattern, so that sums are exact and any misplaced element shows.
constexpr int element(int operand, int row, int k) {
  return (row * row + 7 * k * k + row * k + 3 * operand + row / 5) % 13 - 6;
}

template <Half Type, int Rows, Major Order>
TILEWEFT_DEVICE void fill(OperandTile<Rows, Order>& tile, int operand) {
  for (int i = ptx::thread_index(); i < Rows * 64; i += 128) {
    const int row = i / 64;
    const int k = i % 64;
    const int line = Order == Major::k ? row : row / 64 * 64 + k;
    tile.storage.template element<std::uint16_t>(line, Order == Major::k ? k : row % 64) =
        ptx::pack<Type>(element(operand, row, k), 0);
  }
}

/// Multiplies the lower half of A by B, in two batches, the first of which overwrites the accumulator.
template <int Columns, Half Type, Major AMajor, Major BMajor, bool FromRegisters>
struct Multiply : Probe<128> {
  struct Shared {
    OperandTile<128, AMajor> a;
    OperandTile<256, BMajor> b;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    fill<Type>(shared.a, 0);
    fill<Type>(shared.b, 1);
    ptx::fence_shared_for_tma();
    ptx::sync_block();
    std::array<Fragment, 4> fragments{};
    const int row = 64 + ptx::thread_index() / warp_size * 16 + ptx::lane_index() / 4;
    TILEWEFT_UNROLL
    for (int i = 0; FromRegisters && i < 16; ++i) {
      const int k = i / 2 * 8 + ptx::lane_index() % 4 * 2;
      fragments[i / 4][i % 4] = ptx::pack<Type>(element(0, row + i % 2 * 8, k), element(0, row + i % 2 * 8, k + 1));
      if (i % 4 == 3) ptx::pin(fragments[i / 4]);
    }
    std::array<float, Columns / 2> sums{1000, 1000};
    TILEWEFT_UNROLL
    for (int slice = 0; slice < 4; ++slice) {
      if (slice % 2 == 0) ptx::wgmma_fence();
      const std::uint64_t b = shared.b.descriptor(0, slice);
      if constexpr (FromRegisters) {
        ptx::wgmma<Columns, Type, BMajor>(sums, fragments[slice], b, slice > 0);
      } else {
        ptx::wgmma<Columns, Type, AMajor, BMajor>(sums, shared.a.descriptor(64, slice), b, slice > 0);
      }
      if (slice % 2 == 1) ptx::wgmma_commit();
    }
    ptx::wgmma_wait<1>();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    TILEWEFT_UNROLL
    for (int i = 0; i < Columns / 2; ++i)
      reinterpret_cast<float*>(params.words)[i * threads + ptx::thread_index()] = sums[i];
  }
};

/// The same for a line of i8 or TF32.
template <class Element, class Sum>
struct MultiplyOther : Probe<128> {
  static constexpr int depth = line_bytes / sizeof(Element);
  using Shared = std::array<OperandTile<256, Major::k>, 2>;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    for (int i = ptx::thread_index(); i < 512 * depth; i += 128) {
      const int row = i / depth;
      shared[row / 256].storage.template element<Element>(row % 256, i % depth) =
          static_cast<Element>(element(row / 256, row % 256, i % depth));
    }
    ptx::fence_shared_for_tma();
    ptx::sync_block();
    std::array<Sum, 128> sums{};
    ptx::pin(sums);
    ptx::wgmma_fence();
    TILEWEFT_UNROLL
    for (int slice = 0; slice < 4; ++slice) {
      if constexpr (std::is_integral_v<Sum>) {
        ptx::wgmma_i8<256>(sums, shared[0].descriptor(64, slice), shared[1].descriptor(0, slice));
      } else {
        ptx::wgmma_tf32<256>(sums, shared[0].descriptor(64, slice), shared[1].descriptor(0, slice));
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    TILEWEFT_UNROLL
    for (int i = 0; i < 128; ++i)
      reinterpret_cast<float*>(params.words)[i * threads + ptx::thread_index()] = static_cast<float>(sums[i]);
  }
};

template <class Definition>
void expect_sums(int columns, int depth) {
  const Words expected = table(64 * columns, [&](int word) {
    const int i = word / 128;
    const int lane = word % 32;
    const int row = 64 + word % 128 / 32 * 16 + lane / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    int sum = 0;
    for (int k = 0; k < depth; ++k) sum += element(0, row, k) * element(1, column, k);
    return std::bit_cast<std::uint32_t>(static_cast<float>(sum));
  });
  EXPECT_EQ(probe<Definition>(Words(expected.size())), expected) << columns << " columns";
}

template <int Columns, Half Type, Major AMajor, Major BMajor, bool FromRegisters = false>
void expect_product() {
  expect_sums<Multiply<Columns, Type, AMajor, BMajor, FromRegisters>>(Columns, 64);
}

TEST_F(Instruction, WgmmaOfI8AndTf32) {
  expect_sums<MultiplyOther<std::int8_t, std::int32_t>>(256, 128);
  expect_sums<MultiplyOther<float, float>>(256, 32);
}

TEST_F(Instruction, WgmmaInEveryLayout) {
  expect_product<256, Half::bf16, Major::k, Major::k>();
  expect_product<256, Half::f16, Major::k, Major::mn>();
  expect_product<256, Half::f16, Major::mn, Major::k>();
  expect_product<256, Half::bf16, Major::mn, Major::mn>();
}

TEST_F(Instruction, WgmmaFromRegisters) {
  expect_product<64, Half::f16, Major::k, Major::k, true>();
  expect_product<256, Half::bf16, Major::k, Major::mn, true>();
}

TEST_F(Instruction, WgmmaAtEveryWidth) {
  expect_product<8, Half::bf16, Major::k, Major::k, true>();
  expect_product<16, Half::f16, Major::k, Major::k>();
  expect_product<32, Half::bf16, Major::k, Major::k>();
  expect_product<64, Half::f16, Major::k, Major::k>();
  expect_product<48, Half::bf16, Major::k, Major::k>();
  expect_product<80, Half::bf16, Major::k, Major::k>();
  expect_product<96, Half::bf16, Major::k, Major::k>();
  expect_product<112, Half::bf16, Major::k, Major::k>();
  expect_product<128, Half::f16, Major::k, Major::k>();
  expect_product<144, Half::bf16, Major::k, Major::k>();
  expect_product<224, Half::f16, Major::k, Major::k>();
  expect_product<160, Half::bf16, Major::k, Major::k>();
  expect_product<192, Half::f16, Major::k, Major::k>();
  expect_product<128, Half::bf16, Major::k, Major::mn>();
}

}  // namespace
}  // namespace tileweft::test
