// What a lone warp needs to multiply: copies of its own, turned loads, and the product.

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
    const Fragment right = ptx::load_turned_matrices(shared[1][lane]);
    std::array<float, 4> sums{1000, 1000, 1000, 1000};
    ptx::mma<Type>(sums.data(), left, right[2], right[3]);
    TILEWEFT_UNROLL
    for (int i = 0; i < 4; ++i) params.words[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
};

TEST_F(Instruction, MmaOfATurnedMatrix) {
  const Words expected = table(128, [](int i) {
    int sum = 1000;
    for (int k = 0; k < 16; ++k) sum += left_at(i / 8, k) * right_at(k, 8 + i % 8);
    return sum;
  });
  EXPECT_EQ(probe<WarpProduct<Half::f16>>(Words(128)), expected);
  EXPECT_EQ(probe<WarpProduct<Half::bf16>>(Words(128)), expected);
}

struct SumLanes : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    params.words[ptx::lane_index()] = ptx::sum_lanes(ptx::lane_index() - 2);
  }
};

TEST_F(Instruction, SumLanes) { EXPECT_EQ(probe<SumLanes>(Words(32)), Words(32, 432)); }

}  // namespace
}  // namespace tileweft::test
