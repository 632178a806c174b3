#include "gemm/w4a16/gather.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// With few tokens, all that counts is the time from the previous kernel's end to this kernel's end: one round trip to
/// L2, and the stores.
struct GatherColumns {
  using Params = GatherColumnsParams;
  static constexpr int threads = Params::threads;
  static constexpr int blocks_per_sm = Params::blocks_per_sm;

  /// Scattered reads from shared memory are ten times quicker than from global memory.
  struct Shared {
    std::array<Vector, Params::buffer_vectors> row;
  };

  struct alignas(8) Four {
    std::array<std::uint32_t, 2> pairs;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    ptx::let_next_kernel_start();
    const int first_row = params.windows.divide(ptx::block_index());
    const int start = (ptx::block_index() - first_row * params.windows.value()) * params.window_fours;
    const int begin = start + ptx::thread_index();
    const int end = std::min(start + params.window_fours, static_cast<int>(params.to.columns / 4));
    const auto columns_at = [&](int four) { return four < end ? params.columns[four] : Vector{}; };
    if (begin < end) ptx::prefetch_line(reinterpret_cast<const std::byte*>(params.columns + begin));
    ptx::wait_for_earlier_kernel();
    const Vector first_columns = columns_at(begin);

    // Rows are numbered through all the batches.
    int batch = 0;
    for (int row = first_row;; row += params.row_blocks) {
      const int passed = params.rows.divide(row);
      batch += passed;
      row -= passed * params.rows.value();
      if (batch >= params.to.batches) return;
      const auto gather = [&](const void* from, auto stride) {
        auto* to = reinterpret_cast<Four*>(params.to.at(batch, row, 0));
        Vector next = first_columns;
        TILEWEFT_NO_UNROLL
        for (int four = begin; four < end; four += threads) {
          const Vector columns = next;
          next = columns_at(four + threads);
          const auto pick = [&](int i) -> std::uint32_t {
            const auto column = static_cast<int>(columns.words[i]);
            return column < 0 ? 0 : static_cast<const std::uint16_t*>(from)[column * stride];
          };
          to[four] = {{pick(0) | pick(1) << 16U, pick(2) | pick(3) << 16U}};
        }
      };
      if (params.buffered) {
        load_row(shared, reinterpret_cast<const Vector*>(params.from.at(batch, row, 0)),
                 static_cast<int>(params.from.columns / 8));
        gather(&shared, 1);
        ptx::sync_block();
      } else {
        gather(params.from.at(batch, row, 0), params.from.column_stride);
      }
    }
  }

  TILEWEFT_DEVICE static void load_row(Shared& shared, const Vector* from, int vectors) {
    constexpr int depth = Params::buffer_vectors / threads;
    std::array<Vector, depth> held{};
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (const int index = i * threads + ptx::thread_index(); index < vectors) held[i] = from[index];
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (const int index = i * threads + ptx::thread_index(); index < vectors) shared.row[index] = held[i];
    }
    ptx::sync_block();
  }
};

const KernelTable table{describe<GatherColumns>("gather_columns", every_tier)};

}  // namespace
}  // namespace tileweft::detail::w4a16
