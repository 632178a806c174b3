#include "copy/vectors.hpp"
#include "gemm/dense/direct_params.hpp"
#include "kernels/describe.hpp"
#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/mma.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::dense {
namespace {

/// `mma` only needs both operands to have the same order along K. So a lane loads eight consecutive elements of a row,
/// and gives four to each of two instructions. Likewise, the rows of b are dealt out so that a lane's results are
/// consecutive.
template <Half Type, int Form>
struct DirectGemm {
  using Params = DirectParams;
  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = Params::blocks_per_sm;
  static constexpr int columns = direct_forms[Form].columns;
  static constexpr int steps = direct_forms[Form].steps;
  static constexpr int round_depth = direct_forms[Form].round_depth();
  static constexpr int groups = columns / 8;  ///< Of the eight columns that an instruction computes.
  static constexpr int lane_columns = 2 * groups;

  using Sums = std::array<float, 4 * groups>;

  struct Shared {
    std::array<std::array<float, threads>, 4 * groups> sums;
  };

  struct Corner {
    int batch;
    int row;
    int column;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::thread_index() / warp_size;
    const int splits = 1 << params.splits_log2;
    const int split = warp & (splits - 1);
    const int block_tiles = Params::warps >> params.splits_log2;
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    for (int first = ptx::block_index() * block_tiles; first < params.tiles;
         first += ptx::block_count() * block_tiles) {
      const int tile = first + (warp >> params.splits_log2);
      const int line = params.tiles_across.divide(tile);
      const int batch = params.tiles_down.divide(line);
      const Corner corner{batch, (line - batch * params.tiles_down.value()) * DirectForm::rows,
                          (tile - line * params.tiles_across.value()) * columns};
      Sums sums{};
      if (tile < params.tiles) multiply(params, corner, split, splits, sums);
      if (splits > 1) add_splits(shared, split, splits, sums);
      if (tile < params.tiles && split == 0) store(params, corner, sums);
    }
  }

  /// What a lane has still to load of one row. A row past the edge repeats the last, and its results are never stored.
  TILEWEFT_DEVICE static Run run_of(const Matrix& matrix, int batch, int row, int first_k) {
    const int k = first_k + ptx::lane_index() % 4 * 8;
    return {element_of<std::uint16_t>(matrix, batch, std::min(row, static_cast<int>(matrix.rows) - 1), k),
            static_cast<int>(matrix.columns) - k};
  }

  /// Loads a round of each run, as [run][step], and moves the runs on by `stride` elements. If a vector straddles the
  /// end of K, `is_ragged` must be set, and makes the rest of that vector zero.
  template <std::size_t Rows>
  TILEWEFT_DEVICE static std::array<Vector, Rows * steps> load(const Params::Operand& operand,
                                                               std::array<Run, Rows>& runs, int stride,
                                                               bool is_ragged) {
    const std::int64_t step = 2 * operand.matrix.column_stride;
    std::array vectors = load_vectors<std::uint16_t, steps, DirectForm::step_depth>(runs, step, operand.limit);
    const int count = runs[0].count;
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < Rows; ++i) runs[i] = {runs[i].first + stride * step, count - stride};
    if (!is_ragged) return vectors;
    TILEWEFT_UNROLL
    for (int i = 0; i < 4 * steps; ++i) {
      const int left = count - i / 4 * DirectForm::step_depth - i % 4 * 2;
      const std::uint32_t mask = (left > 0 ? 0xFFFFU : 0U) | (left > 1 ? 0xFFFF'0000U : 0U);
      TILEWEFT_UNROLL
      for (std::size_t row = 0; row < Rows; ++row) vectors[row * steps + i / 4].words[i % 4] &= mask;
    }
    return vectors;
  }

  TILEWEFT_DEVICE static void multiply(const Params& params, const Corner& corner, int split, int splits, Sums& sums) {
    const int quad = ptx::lane_index() / 4;
    const int first_k = split * round_depth;
    const int stride = splits * round_depth;
    std::array a_runs{run_of(params.a.matrix, corner.batch, corner.row + quad, first_k),
                      run_of(params.a.matrix, corner.batch, corner.row + quad + 8, first_k)};
    std::array<Run, groups> b_runs{};
    TILEWEFT_UNROLL
    for (int group = 0; group < groups; ++group) {
      const int column = corner.column + quad / 2 * lane_columns + 2 * group + quad % 2;
      b_runs[group] = run_of(params.b.matrix, corner.batch, column, first_k);
    }
    TILEWEFT_NO_UNROLL
    for (int left = static_cast<int>(params.a.matrix.columns) - first_k; left > 0; left -= stride) {
      const bool is_ragged = left < round_depth && left % 8 != 0;
      const std::array a = load(params.a, a_runs, stride, is_ragged);
      const std::array b = load(params.b, b_runs, stride, is_ragged);
      TILEWEFT_UNROLL
      for (int i = 0; i < 2 * steps; ++i) {
        const int step = i / 2;
        const int word = i % 2 * 2;
        const auto& upper = a[step].words;
        const auto& lower = a[steps + step].words;
        TILEWEFT_UNROLL
        for (int group = 0; group < groups; ++group) {
          const auto& second = b[group * steps + step].words;
          ptx::mma<Type>(&sums[4 * group], {upper[word], lower[word], upper[word + 1], lower[word + 1]}, second[word],
                         second[word + 1]);
        }
      }
    }
  }

  /// Block-wide: a tile's first warp adds the others' sums to its own, in order.
  TILEWEFT_DEVICE static void add_splits(Shared& shared, int split, int splits, Sums& sums) {
    TILEWEFT_UNROLL
    for (int i = 0; i < 4 * groups; ++i) shared.sums[i][ptx::thread_index()] = sums[i];
    ptx::sync_block();
    for (int other = 1; split == 0 && other < splits; ++other) {
      TILEWEFT_UNROLL
      for (int i = 0; i < 4 * groups; ++i) sums[i] += shared.sums[i][ptx::thread_index() + other * warp_size];
    }
    ptx::sync_block();
  }

  TILEWEFT_DEVICE static void store(const Params& params, const Corner& corner, const Sums& sums) {
    const Matrix& d = params.output.matrix;
    const int column = corner.column + ptx::lane_index() % 4 * lane_columns;
    TILEWEFT_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = corner.row + 8 * half + ptx::lane_index() / 4;
      if (row >= d.rows || column >= d.columns) return;
      std::array<float, lane_columns> values{};
      TILEWEFT_UNROLL
      for (int i = 0; i < lane_columns; ++i)
        values[i] = params.alpha * (half == 0 ? sums[i / 2 * 4 + i % 2] : sums[i / 2 * 4 + i % 2 + 2]);
      add_addends(values, params.output, corner.batch, row, column);
      params.function(values);
      store_in_row(values, static_cast<int>(d.columns) - column, d, d.at(corner.batch, row, column),
                   params.output.aligned);
    }
  }
};

template <Half Type, int Form>
Kernel describe_direct() {
  return describe<DirectGemm<Type, Form>>(direct_forms[Form].kernel(Type == Half::f16 ? DType::f16 : DType::bf16));
}

const KernelTable table{describe_direct<Half::f16, 0>(), describe_direct<Half::f16, 1>(),
                        describe_direct<Half::bf16, 0>(), describe_direct<Half::bf16, 1>()};

}  // namespace
}  // namespace tileweft::detail::dense
