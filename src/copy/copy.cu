#include "copy/copy.hpp"
#include "copy/vectors.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {
namespace {

/// A mask to OR into every word. If the failure word is set it is all ones, which is NaN in every floating-point type.
TILEWEFT_DEVICE std::uint32_t spoil_mask(const CopyParams& params) {
  return params.failure != nullptr && ptx::load_relaxed(*params.failure) != 0 ? ~0U : 0U;
}

TILEWEFT_DEVICE Vector spoiled(const Vector& vector, std::uint32_t spoil) {
  const auto [x, y, z, w] = vector.words;
  return {{x | spoil, y | spoil, z | spoil, w | spoil}};
}

/// Calls `action(batch, number)` for each of this thread's pieces. `number` counts from the start of the batch.
TILEWEFT_DEVICE void for_my_pieces(const CopyParams& params, const auto& action) {
  const std::int64_t batch_pieces = std::int64_t{params.across} * params.down;
  for (std::int64_t piece = std::int64_t{ptx::block_index()} * StreamingKernel::threads + ptx::thread_index();
       piece < params.to.batches * batch_pieces; piece += std::int64_t{ptx::block_count()} * StreamingKernel::threads)
    action(piece / batch_pieces, piece % batch_pieces);
}

/// For a target with contiguous rows. Rows may start anywhere on either side: the vectors are cut where the target's
/// are aligned, and the source's are shifted to match.
template <class Element>
struct CopyRows : StreamingKernel {
  using Params = CopyParams;
  struct Shared {};
  static constexpr int blocks_per_sm = 3;
  static constexpr int depth = Params::piece_vectors;
  static constexpr int size = sizeof(Element);
  static constexpr int per_vector = vector_bytes / size;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const std::uint32_t spoil = spoil_mask(params);
    if (params.is_in_place && spoil == 0) return;
    for_my_pieces(params, [&](std::int64_t batch, std::int64_t number) {
      copy_piece(params, batch, static_cast<int>(number / params.across) * (params.pieces_go_down ? depth : 1),
                 static_cast<int>(number % params.across) * per_vector, spoil);
    });
  }

  TILEWEFT_DEVICE static void copy_piece(const Params& params, std::int64_t batch, int top, int left,
                                         std::uint32_t spoil) {
    const int row_step = params.pieces_go_down ? 1 : 0;
    const int column_step = params.pieces_go_down ? 0 : params.across * per_vector;
    const std::int64_t step = params.from.column_stride * size;
    std::byte* from = element_of<Element>(params.from, batch, top, left);
    std::byte* to = element_of<Element>(params.to, batch, top, left);
    std::array<Run, depth> sources{};
    std::array<std::byte*, depth> targets{};
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      const int column = left + i * column_step;
      const int columns = top + i * row_step < params.to.rows ? static_cast<int>(params.to.columns) : 0;
      sources[i] = {from, columns - column};
      targets[i] = to;
      from += row_step * params.from.row_stride * size + column_step * step;
      to += (row_step * params.to.row_stride + column_step) * size;
      if (!params.has_heads) continue;
      // Go back to the aligned address before, or to the start of the row.
      const int past = (Run{targets[i], 0}.misalignment() + vector_bytes - 1) % vector_bytes / size + 1;
      const int back = std::min(past, column);
      sources[i] = {sources[i].first - back * step, std::min(column - past + per_vector, columns) - (column - back)};
      targets[i] -= back * size;
    }
    const std::array held = load_vectors<Element>(sources, step, params.from_limit);
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i)
      store_vector<Element>({targets[i], sources[i].count}, size, spoiled(held[i], spoil));
  }
};

/// For a column-major source and a target with aligned rows. Each thread transposes, in its registers, a square that
/// is one vector each way. The threads go down a *band* of the target, which is a few vectors wide.
template <class Element>
struct CopyTransposed : StreamingKernel {
  using Params = CopyParams;
  struct Shared {};
  static constexpr int blocks_per_sm = 2;
  static constexpr int size = sizeof(Element);
  static constexpr int side = vector_bytes / size;
  /// The columns in flight together. A square of bytes leaves no registers for more.
  static constexpr int depth = size == 1 ? 2 : side;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const std::uint32_t spoil = spoil_mask(params);
    const std::int64_t band_pieces = std::int64_t{Params::band_vectors} * params.down;
    for_my_pieces(params, [&](std::int64_t batch, std::int64_t number) {
      const int band_start = static_cast<int>(number / band_pieces) * Params::band_vectors;
      const int width = std::min(params.across - band_start, int{Params::band_vectors});
      const std::int64_t in_band = number % band_pieces;
      copy_square(params, batch, static_cast<int>(in_band / width) * side,
                  (band_start + static_cast<int>(in_band % width)) * side, spoil);
    });
  }

  TILEWEFT_DEVICE static void copy_square(const Params& params, std::int64_t batch, int top, int left,
                                          std::uint32_t spoil) {
    const int rows = static_cast<int>(params.to.rows) - top;
    const int columns = static_cast<int>(params.to.columns) - left;
    std::array<Vector, side> square{};
    std::byte* from = element_of<Element>(params.from, batch, top, left);
    TILEWEFT_UNROLL
    for (int first = 0; first < side; first += depth) {
      std::array<Run, depth> sources{};
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i, from += params.from.column_stride * size)
        sources[i] = {from, first + i < columns ? rows : 0};
      const std::array held = load_vectors<Element>(sources, params.from.row_stride * size, params.from_limit);
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) square[first + i] = held[i];
    }
    std::byte* to = element_of<Element>(params.to, batch, top, left);
    TILEWEFT_UNROLL
    for (int i = 0; i < side; ++i, to += params.to.row_stride * size)
      store_vector<Element>({to, i < rows ? columns : 0}, size, spoiled(elements_at<Element>(square, i), spoil));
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

template <class Element>
KernelTable table_for() {
  const std::string bits = std::to_string(8 * sizeof(Element)) + "bit";
  return {describe<CopyRows<Element>>("copy_rows_" + bits, every_tier),
          describe<CopyTransposed<Element>>("copy_transposed_" + bits, every_tier),
          describe<CopySquares<Element>>("copy_squares_" + bits, every_tier)};
}

[[maybe_unused]] const std::array tables{table_for<std::uint8_t>(), table_for<std::uint16_t>(),
                                         table_for<std::uint32_t>()};

}  // namespace
}  // namespace tileweft::detail
