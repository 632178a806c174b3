#include "copy/copy.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {
namespace {

/// A mask to OR into every word. If the failure word is set it is all ones, which is NaN in every floating-point type.
TILEWEFT_DEVICE std::uint32_t spoil_mask(const CopyParams& params) {
  return params.failure != nullptr && ptx::load_relaxed(*params.failure) != 0 ? ~0U : 0U;
}

/// For rows that are whole, aligned vectors on both sides.
struct CopyVectors : StreamingKernel {
  using Params = CopyParams;
  struct Shared {};
  static constexpr int depth = Params::run_vectors / threads;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const std::uint32_t spoil = spoil_mask(params);
    if (params.is_in_place && spoil == 0) return;
    const int per_vector = 16 / size_of(params.to.dtype);
    const std::int64_t row_vectors = params.to.columns / per_vector;
    const std::int64_t count = params.to.batches * params.to.rows * row_vectors;
    for (std::int64_t run = ptx::block_index(); run * Params::run_vectors < count; run += ptx::block_count()) {
      std::array<Vector, depth> held{};
      std::array<Vector*, depth> places{};
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        const std::int64_t index = run * Params::run_vectors + (i * threads + ptx::thread_index());
        if (index >= count) break;
        const std::int64_t line = index / row_vectors;
        const std::int64_t batch = line / params.to.rows;
        const std::int64_t row = line - batch * params.to.rows;
        const std::int64_t column = (index - line * row_vectors) * per_vector;
        held[i] = *reinterpret_cast<const Vector*>(params.from.at(batch, row, column));
        places[i] = reinterpret_cast<Vector*>(params.to.at(batch, row, column));
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        const auto [x, y, z, w] = held[i].words;
        if (places[i] != nullptr) *places[i] = {{x | spoil, y | spoil, z | spoil, w | spoil}};
      }
    }
  }
};

/// For any strides. A square tile passes through shared memory, so that both the loads and the stores are coalesced.
template <class Element>
struct CopySquares : StreamingKernel {
  using Params = CopyParams;
  static constexpr int side = Params::side;
  /// The extra word in each row puts a column's elements in different banks.
  static constexpr int pitch = side + 4 / sizeof(Element);

  struct Shared {
    std::array<Element, side * pitch> square;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const auto spoil = static_cast<Element>(spoil_mask(params));
    const std::int64_t down = ceil_div(params.to.rows, side);
    const std::int64_t across = ceil_div(params.to.columns, side);
    for (std::int64_t index = ptx::block_index(); index < params.to.batches * down * across;
         index += ptx::block_count()) {
      const std::int64_t batch = index / across / down;
      const std::int64_t top = index / across % down * side;
      const std::int64_t left = index % across * side;
      const auto for_my_elements = [&](const Matrix& matrix, bool go_down, const auto& action) {
        constexpr int lines = threads / side;
        const int fast = ptx::thread_index() % side;
        const int slow = ptx::thread_index() / side;
        const int row = go_down ? fast : slow;
        const int column = go_down ? slow : fast;
        const int rows_left = static_cast<int>(matrix.rows - top) - row;
        const int columns_left = static_cast<int>(matrix.columns - left) - column;
        if (rows_left <= 0 || columns_left <= 0) return;
        auto* global = reinterpret_cast<Element*>(matrix.at(batch, top + row, left + column));
        Element* held = &shared.square[row * pitch + column];
        TILEWEFT_UNROLL
        for (int line = 0; line < side; line += lines) {
          if (line < (go_down ? columns_left : rows_left)) action(*global, *held);
          global += lines * (go_down ? matrix.column_stride : matrix.row_stride);
          held += lines * (go_down ? 1 : pitch);
        }
      };
      for_my_elements(params.from, params.read_down, [](const Element& global, Element& held) { held = global; });
      ptx::sync_block();
      for_my_elements(params.to, false, [&](Element& global, const Element& held) { global = held | spoil; });
      ptx::sync_block();
    }
  }
};

const KernelTable table{
    describe<CopyVectors>("copy_vectors", every_tier),
    describe<CopySquares<std::uint8_t>>("copy_squares_8bit", every_tier),
    describe<CopySquares<std::uint16_t>>("copy_squares_16bit", every_tier),
    describe<CopySquares<std::uint32_t>>("copy_squares_32bit", every_tier),
};

}  // namespace
}  // namespace tileweft::detail
