#include "gemm/common/gate.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {
namespace {

/// A block takes a stretch of one row at a time. A thread's columns lie a block apart, so any strides coalesce.
struct Gate : StreamingKernel {
  using Params = GateParams;
  struct Shared {};
  static constexpr int stretch = threads * Params::piece_columns;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Matrix& result = params.result;
    const std::int64_t across = ceil_div(result.columns, stretch);
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (std::int64_t item = ptx::block_index(); item < result.batches * result.rows * across;
         item += ptx::block_count()) {
      const std::int64_t batch = item / across / result.rows;
      const std::int64_t row = item / across - batch * result.rows;
      const std::int64_t first = item % across * stretch + ptx::thread_index();
      const auto load = [&](const Matrix& matrix) {
        std::array<float, Params::piece_columns> values{};
        TILEWEFT_UNROLL
        for (int i = 0; i < Params::piece_columns; ++i) {
          if (first + i * threads < result.columns)
            values[i] = Packed<DType::f32, 1>::load(matrix.at(batch, row, first + i * threads))[0];
        }
        return values;
      };
      const auto gates = load(params.gate);
      const auto ups = load(params.up);
      const auto values = gated<Params::piece_columns>(
          1, params.function, [&](int i) { return gates[i]; }, [&](int i) { return ups[i]; });
      TILEWEFT_UNROLL
      for (int i = 0; i < Params::piece_columns; ++i)
        store_in_row(std::array{values[i]}, first + i * threads < result.columns ? 1 : 0, result,
                     result.at(batch, row, first + i * threads), true);
    }
  }
};

const KernelTable table{describe<Gate>("gate", every_tier)};

}  // namespace
}  // namespace tileweft::detail
