#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "norm/params.hpp"
#include "norm/row.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail {
namespace {

/// A team passes over its row twice, to sum the squares and to scale. The second pass reads from L1, and each thread
/// reads only what it read or wrote in the first, so a call may work in place.
struct RmsNormKernel : StreamingKernel {
  using Params = NormParams;
  static constexpr int warps = threads / warp_size;
  /// Each warp's sum of squares. Rows use the two sets in turn, which saves a barrier.
  using Shared = std::array<std::array<float, warps>, 2>;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const Matrix& weight = params.norm.weight;
    if (const int column = ptx::thread_index() * 32; column < weight.columns)
      ptx::prefetch_line(weight.at(0, 0, column));
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    with_type(params.x.dtype, [&]<DType Type>() { take_rows<Type>(params, shared); });
  }

 private:
  /// A thread's part of a row. Past the last row it has no columns.
  struct Row {
    std::int64_t batch;
    std::int64_t row;
    int first;
    int step;
    int columns;

    template <DType Type>
    [[nodiscard]] TILEWEFT_DEVICE Packed<Type, 8> load(const Matrix& matrix, int column, bool is_aligned) const {
      return load_octet<Type>(matrix.at(batch, row, column), matrix.column_stride, columns - column, is_aligned);
    }
    TILEWEFT_DEVICE void store(const Octet& values, const Matrix& matrix, int column, bool is_aligned) const {
      store_in_row(values, columns - column, matrix, matrix.at(batch, row, column), is_aligned);
    }
  };

  template <DType Type>
  TILEWEFT_DEVICE static void take_rows(const Params& params, Shared& shared) {
    const Matrix& x = params.x;
    const int team = 1 << params.team_bits;
    const int teams = threads >> params.team_bits;
    const int warp = ptx::thread_index() / warp_size;
    const int team_warps = team / warp_size;
    int turn = 0;
    TILEWEFT_NO_UNROLL
    for (std::int64_t first = std::int64_t{ptx::block_index()} * teams; first < x.batches * x.rows;
         first += ptx::block_count() * teams, turn ^= 1) {
      const std::int64_t number = first + (ptx::thread_index() >> params.team_bits);
      const std::int64_t batch = x.batches > 1 ? number / x.rows : 0;
      const Row row{batch, number - batch * x.rows, (ptx::thread_index() & (team - 1)) * 8, team * 8,
                    number < x.batches * x.rows ? static_cast<int>(x.columns) : 0};
      const float own = add_up<Type>(params, row);
      ptx::sync_warp();
      const float of_warp = sum_over_warp(own);
      if (ptx::lane_index() == 0) shared[turn][warp] = of_warp;
      ptx::sync_block();
      float squares = 0;
      for (int other = 0; other < team_warps; ++other) squares += shared[turn][(warp & -team_warps) + other];
      scale<Type>(params, row, params.norm.factor(squares));
    }
  }

  /// Stores x plus the residual, if there is one. Returns this thread's sum of squares.
  template <DType Type>
  TILEWEFT_DEVICE static float add_up(const Params& params, const Row& row) {
    constexpr int depth = Type == DType::f32 ? 1 : Params::depth;
    const bool adds = params.sum.data != nullptr;
    float squares = 0;
    TILEWEFT_NO_UNROLL
    for (int first = row.first; first < row.columns; first += depth * row.step) {
      std::array<Packed<Type, 8>, depth> terms;
      std::array<Packed<Type, 8>, depth> residuals{};
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        terms[i] = row.load<Type>(params.x, first + i * row.step, params.is_aligned);
        if (adds) residuals[i] = row.load<Type>(params.residual, first + i * row.step, params.is_aligned);
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (adds) {
          Octet sums;
          TILEWEFT_UNROLL
          for (int j = 0; j < 8; ++j) sums[j] = terms[i][j] + residuals[i][j];
          row.store(sums, params.sum, first + i * row.step, params.is_aligned);
          Packed<Type, 8>::store(reinterpret_cast<std::byte*>(&terms[i]), sums.data());
        }
        add_squares(squares, terms[i]);
      }
    }
    return squares;
  }

  template <DType Type>
  TILEWEFT_DEVICE static void scale(const Params& params, const Row& row, float factor) {
    const Matrix& source = params.sum.data != nullptr ? params.sum : params.x;
    TILEWEFT_NO_UNROLL
    for (int column = row.first; column < row.columns; column += row.step) {
      const Packed<Type, 8> octet = row.load<Type>(source, column, params.is_aligned);
      Octet values = load_weights(params.norm, column);
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) values[i] *= octet[i] * factor;
      row.store(values, params.y, column, params.is_aligned);
    }
  }
};

const KernelTable table{describe<RmsNormKernel>("rms_norm", every_tier)};

}  // namespace
}  // namespace tileweft::detail
