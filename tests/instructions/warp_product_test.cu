// What a lone warp needs to multiply: `cp.async`, `ldmatrix` with transposition, and `mma`.

#include "tests/instructions/probe.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/convert.hpp"
#include "tileweft/detail/ptx/matrix.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/mma.hpp"

namespace tileweft::test {
namespace {

/// Reverses 32 vectors, of which every third is absent.
template <bool WithBarrier>
struct CopyAsync : Probe<32> {
  struct Shared {
    std::array<Vector, 32> vectors;
    Mbarrier landed;
  };
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int lane = ptx::lane_index();
    Vector* const own = reinterpret_cast<Vector*>(params.words) + lane;
    if (lane == 0) ptx::init(shared.landed, warp_size);
    ptx::sync_block();
    ptx::copy_async(shared.vectors[lane], lane % 3 == 0 ? nullptr : reinterpret_cast<const std::byte*>(own),
                    lane % 3 != 0);
    if constexpr (WithBarrier) {
      ptx::arrive_after_copies(shared.landed);
      ptx::wait(shared.landed, 0);
    } else {
      ptx::wait_for_copies();
    }
    ptx::sync_warp();
    *own = shared.vectors[31 - lane];
  }
};

TEST_F(Instruction, CopyAsyncFillsAbsentVectorsWithZeros) {
  const Words counting = table(128, [](int i) { return i + 1; });
  const Words expected = table(128, [](int i) { return (31 - i / 4) % 3 == 0 ? 0 : (31 - i / 4) * 4 + i % 4 + 1; });
  EXPECT_EQ(probe<CopyAsync<true>>(counting), expected);
  EXPECT_EQ(probe<CopyAsync<false>>(counting), expected);
}

/// Copies the first `lane` % 17 bytes of two vectors, in two groups, and reads the first group before the second.
struct CopyParts : Probe<32> {
  using Shared = std::array<Vector, 64>;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int lane = ptx::lane_index();
    auto* const vectors = reinterpret_cast<Vector*>(params.words);
    for (int own = lane; own < 64; own += warp_size) {
      ptx::copy_async_part(shared[own], reinterpret_cast<const std::byte*>(vectors + own), lane % 17);
      ptx::commit_copies();
    }
    ptx::wait_for_groups<1>();
    vectors[lane] = shared[lane];
    ptx::wait_for_groups<0>();
    vectors[lane + warp_size] = shared[lane + warp_size];
  }
};

TEST_F(Instruction, CopyAsyncPartFillsTheRestWithZeros) {
  const Words expected = table(256, [](int i) {
    return static_cast<std::uint32_t>((1ULL << 8 * std::clamp(i / 4 % 32 % 17 - i % 4 * 4, 0, 4)) - 1);
  });
  EXPECT_EQ(probe<CopyParts>(Words(256, ~0U)), expected);
}

struct CopyIfWanted : Probe<32> {
  using Shared = std::array<Vector, warp_size>;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int lane = ptx::lane_index();
    Vector& own = reinterpret_cast<Vector*>(params.words)[lane];
    shared[lane] = {{7, 7, 7, 7}};
    ptx::copy_async_if(shared[lane], reinterpret_cast<const std::byte*>(&own), lane % 3 == 0);
    ptx::wait_for_copies();
    own = shared[lane];
  }
};

TEST_F(Instruction, CopyAsyncIfLeavesTheRestAlone) {
  EXPECT_EQ(probe<CopyIfWanted>(table(128, [](int i) { return i; })),
            table(128, [](int i) { return i / 4 % 3 == 0 ? i : 7; }));
}

constexpr int left_at(int row, int k) { return (row * 7 + k * k) % 11 - 5; }
constexpr int right_at(int k, int column) { return (k * 3 + column * column) % 13 - 6; }

/// Multiplies two row-major matrices of 16 x 16, of which it takes 8 columns of the second.
template <Half Type>
struct WarpProduct : Probe<32> {
  using Shared = std::array<std::array<Vector, 32>, 2>;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int lane = ptx::lane_index();
    for (int i = 0; i < 4; ++i) {
      const int column = lane / 16 * 8 + 2 * i;
      shared[0][lane].words[i] = ptx::pack<Type>(left_at(lane % 16, column), left_at(lane % 16, column + 1));
      shared[1][lane].words[i] = ptx::pack<Type>(right_at(lane % 16, column), right_at(lane % 16, column + 1));
    }
    ptx::sync_warp();
    const Fragment left = ptx::load_matrices(shared[0][lane]);
    const Fragment right = ptx::load_transposed_matrices(shared[1][lane]);
    std::array<float, 4> sums{1000, 1000, 1000, 1000};
    ptx::mma<Type>(sums.data(), left, right[2], right[3]);
    TILEWEFT_UNROLL
    for (int i = 0; i < 4; ++i) params.words[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
};

TEST_F(Instruction, MmaOfATransposedMatrix) {
  const Words expected = table(128, [](int i) {
    int sum = 1000;
    for (int k = 0; k < 16; ++k) sum += left_at(i / 8, k) * right_at(k, 8 + i % 8);
    return sum;
  });
  EXPECT_EQ(probe<WarpProduct<Half::f16>>(Words(128)), expected);
  EXPECT_EQ(probe<WarpProduct<Half::bf16>>(Words(128)), expected);
}

/// Multiplies 16 rows of 8 words by 8 columns. A word is one TF32, or four i8.
template <int Count>
struct WordProduct : Probe<32> {
  template <class Element>
  TILEWEFT_DEVICE static std::uint32_t word(int number, const Element& element) {
    if (Count == 1) return std::bit_cast<std::uint32_t>(static_cast<float>(element(number)));
    std::uint32_t bytes = 0;
    for (int i = 0; i < Count; ++i) bytes |= (element(Count * number + i) & 0xFFU) << (8 * i);
    return bytes;
  }

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int line = ptx::lane_index() / 4;
    const int first = ptx::lane_index() % 4;
    const auto left = [&](int i) {
      return word(first + i / 2 * 4, [&](int k) { return left_at(line + i % 2 * 8, k); });
    };
    const auto right = [&](int i) { return word(first + i * 4, [&](int k) { return right_at(k, line); }); };
    std::array<std::conditional_t<Count == 1, float, std::int32_t>, 4> sums{1000, 1000, 1000, 1000};
    if constexpr (Count == 1) {
      ptx::mma_tf32(sums.data(), {left(0), left(1), left(2), left(3)}, right(0), right(1));
    } else {
      ptx::mma_i8(sums.data(), {left(0), left(1), left(2), left(3)}, right(0), right(1));
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < 4; ++i) params.words[(line + i / 2 * 8) * 8 + first * 2 + i % 2] = sums[i];
  }
};

/// 1000 more than each of 8 columns of the product, over `depth` elements from `first` on.
Words products(int rows, int depth, const std::function<int(int row)>& first) {
  return table(8 * rows, [&](int i) {
    int sum = 1000;
    for (int k = first(i / 8); k < first(i / 8) + depth; ++k) sum += left_at(i / 8, k) * right_at(k, i % 8);
    return sum;
  });
}

TEST_F(Instruction, MmaOfTf32AndI8) {
  const auto from_the_start = [](int /*row*/) { return 0; };
  EXPECT_EQ(probe<WordProduct<1>>(Words(128)), products(16, 8, from_the_start));
  EXPECT_EQ(probe<WordProduct<4>>(Words(128)), products(16, 32, from_the_start));
}

/// Each quarter multiplies 8 rows of its own, and its own 4 of K.
struct QuarterProducts : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int lane = ptx::lane_index();
    const int quarter = lane / 4 % 4;
    const int line = lane % 4 + lane / 16 * 4;
    const int k = 4 * quarter;
    const auto left = [&](int i) {
      return ptx::pack<Half::f16>(left_at(8 * quarter + line, k + i), left_at(8 * quarter + line, k + i + 1));
    };
    const auto right = [&](int i) { return ptx::pack<Half::f16>(right_at(k + i, line), right_at(k + i + 1, line)); };
    std::array<float, 8> sums{1000, 1000, 1000, 1000, 1000, 1000, 1000, 1000};
    ptx::mma_in_quarters(sums.data(), {left(0), left(2)}, {right(0), right(2)});
    TILEWEFT_UNROLL
    for (int i = 0; i < 8; ++i)
      params.words[(8 * quarter + (lane & 1) + (i & 2) + lane / 16 * 4) * 8 + (i & 4) + (lane & 2) + (i & 1)] = sums[i];
  }
};

TEST_F(Instruction, MmaInQuarters) {
  EXPECT_EQ(probe<QuarterProducts>(Words(256)), products(32, 4, [](int row) { return row / 8 * 4; }));
}

struct SumLanes : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    params.words[ptx::lane_index()] = ptx::sum_lanes(ptx::lane_index() - 2);
  }
};

TEST_F(Instruction, SumLanes) { EXPECT_EQ(probe<SumLanes>(Words(32)), Words(32, 432)); }

}  // namespace
}  // namespace tileweft::test
