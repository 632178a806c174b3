#include "gemm/dense/dot/params.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/mma.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::dense {
namespace {

/// Dot products. A block sums one slice of K for one element. The last of an element's blocks to finish adds up their
/// sums, in an order that does not depend on which block that is.
template <DType Type>
struct Dot : StreamingKernel {
  using Params = DotParams;
  struct Shared {
    std::array<float, threads / warp_size> warp_sums;
    bool is_last;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (int item = ptx::block_index(); item < params.items; item += ptx::block_count()) {
      const int slices = params.slices.value();
      const int element = params.slices.divide(item);
      const int line = params.columns.divide(element);
      const int batch = params.rows.divide(line);
      const Coordinates at{element - line * params.columns.value(), line - batch * params.rows.value(), batch};
      const float own = sum_in_block(shared, multiply(params, at, item - element * slices));
      if (ptx::thread_index() == 0) {
        params.partials[item] = own;
        shared.is_last = ptx::increment_global(params.counters[element]) == slices - 1;
      }
      ptx::sync_block();
      if (!shared.is_last) continue;
      float sum = 0;
      TILEWEFT_NO_UNROLL
      for (int slice = ptx::thread_index(); slice < slices; slice += threads)
        sum += params.partials[element * slices + slice];
      sum = sum_in_block(shared, sum);
      if (ptx::thread_index() == 0) {
        params.counters[element] = 0;
        store_element(sum, params.alpha, params.output, params.function, at);
      }
      ptx::sync_block();
    }
  }

 private:
  /// The vector of `row` from element `k`, with zeros from the row's `end` on.
  TILEWEFT_DEVICE static Vector load(const std::byte* row, std::int64_t k, std::int64_t end) {
    if (k + 8 <= end) return *reinterpret_cast<const Vector*>(row + 2 * k);
    Vector vector{};
    TILEWEFT_UNROLL
    for (int i = 0; i < 7; ++i) {
      if (k + i < end)
        vector.words[i / 2] |= std::uint32_t{reinterpret_cast<const std::uint16_t*>(row)[k + i]} << (i % 2 * 16);
    }
    return vector;
  }

  /// This thread's part of a slice. Each four lanes give the tensor cores a row of the first factor and the same column
  /// of the second, so the products that count lie on the diagonal.
  TILEWEFT_DEVICE static float multiply(const Params& params, Coordinates at, int slice) {
    constexpr int sweep = threads * 8;
    const std::byte* const a = params.a.at(at.batch, at.outer, 0);
    const std::byte* const b = params.b.at(at.batch, at.inner, 0);
    float total = 0;
    TILEWEFT_NO_UNROLL
    for (std::int64_t first = std::int64_t{slice} * Params::loads * sweep; first < params.a.columns;
         first += std::int64_t{params.slices.value()} * Params::loads * sweep) {
      std::array<std::array<Vector, 2>, Params::loads> pairs{};
      TILEWEFT_UNROLL
      for (int i = 0; i < Params::loads; ++i) {
        const std::int64_t k = first + (i * sweep + ptx::thread_index() * 8);
        pairs[i] = {load(a, k, params.a.columns), load(b, k, params.a.columns)};
      }
      ptx::sync_warp();
      std::array<float, 4> sums{};
      TILEWEFT_UNROLL
      for (int i = 0; i < 4 * Params::loads; i += 2) {
        const auto& [left, right] = pairs[i / 4];
        ptx::mma<Packed<Type, 1>::half>(sums.data(), {left.words[i % 4], 0, left.words[i % 4 + 1], 0},
                                        right.words[i % 4], right.words[i % 4 + 1]);
      }
      const int row = ptx::lane_index() / 4;
      if (ptx::lane_index() % 4 == row / 2) total += row % 2 == 0 ? sums[0] : sums[1];
    }
    return total;
  }

  /// Block-wide. The block must synchronise between two calls.
  TILEWEFT_DEVICE static float sum_in_block(Shared& shared, float value) {
    TILEWEFT_UNROLL
    for (int mask = 1; mask < warp_size; mask *= 2) value += ptx::exchange(value, mask);
    if (ptx::lane_index() == 0) shared.warp_sums[ptx::thread_index() / warp_size] = value;
    ptx::sync_block();
    float sum = 0;
    for (const float warp_sum : shared.warp_sums) sum += warp_sum;
    return sum;
  }
};

const KernelTable table{describe<Dot<DType::f16>>(DotParams::kernel(DType::f16)),
                        describe<Dot<DType::bf16>>(DotParams::kernel(DType::bf16))};

}  // namespace
}  // namespace tileweft::detail::dense
