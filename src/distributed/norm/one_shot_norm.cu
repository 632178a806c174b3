#include "comm/collectives/kernel/packet_sum.hpp"
#include "comm/collectives/kernel/run_access.hpp"
#include "distributed/norm/params.hpp"
#include "kernels/describe.hpp"
#include "norm/row.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

namespace tileweft::detail::distributed {
namespace {

/// The one-shot all-reduce, and then the residual and the norm. A block takes whole rows, so it waits only for other
/// ranks. Each thread reads an octet before it writes there, so a call may work in place.
template <DType Type>
struct OneShotNorm {
  using Params = OneShotNormParams;
  static constexpr int row_warps = 16;  ///< One more handles the call's signals.
  static constexpr int row_threads = row_warps * warp_size;
  static constexpr int threads = row_threads + warp_size;
  static constexpr int blocks_per_sm = 1;
  /// Each warp's sum of squares. Rows use the two sets in turn, which saves a barrier.
  using Shared = std::array<std::array<float, row_warps>, 2>;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    prefetch_weights(params.norm);
    ptx::wait_for_earlier_kernel();
    if (params.lets_next_kernel_start) ptx::let_next_kernel_start();
    const bool is_signal_warp = ptx::thread_index() >= row_threads;
    Sum sum(params.call, params.slot_packets);
    sum.begin(is_signal_warp);
    if (is_signal_warp) return;
    const auto rows = static_cast<int>(params.x.batches * params.x.rows);
    TILEWEFT_NO_UNROLL
    for (int number = ptx::block_index(), turn = 0; number < rows; number += ptx::block_count(), turn ^= 1)
      take_row(params, sum, number, shared[turn]);
  }

 private:
  using Sum = comm::PacketSum<Type, 4>;  ///< Polling more ranks together would not fit the registers.
  using Elements = Packed<Type, 8>;
  static constexpr int octet_packets = 8 / Sum::count;
  using Parts = std::array<typename Sum::Group, octet_packets>;
  static constexpr int step = 8 * row_threads;

  TILEWEFT_DEVICE static void take_row(const Params& params, Sum& sum, int number,
                                       std::array<float, row_warps>& warp_squares) {
    const auto columns = static_cast<int>(params.x.columns);
    const int batch = params.x.batches > 1 ? number / static_cast<int>(params.x.rows) : 0;
    const int row = number - batch * static_cast<int>(params.x.rows);
    const int first = 8 * ptx::opaque(ptx::thread_index());
    const auto load = [&](const Matrix& matrix, int column) {
      return load_octet<Type>(matrix.at(batch, row, column), matrix.column_stride, columns - column, params.is_aligned);
    };
    const auto store = [&](const Octet& values, const Matrix& matrix, int column) {
      store_in_row(values, columns - column, matrix, matrix.at(batch, row, column), params.is_aligned);
    };
    // Neighbouring threads have neighbouring packets.
    const auto packet_index = [&](int column, int part) {
      return (number * octet_packets + part) * ceil_div(columns, 8) + column / 8;
    };

    const auto inboxes = sum.nearest_inboxes();
    TILEWEFT_NO_UNROLL
    for (int column = first; column < columns; column += step) {
      const auto parts = std::bit_cast<Parts>(load(params.x, column));
      TILEWEFT_UNROLL
      for (int part = 0; part < octet_packets; ++part) sum.send(inboxes, packet_index(column, part), parts[part]);
    }

    float squares = 0;
    Elements last{};
    TILEWEFT_NO_UNROLL
    for (int column = first; column < columns; column += step) {
      const bool adds = params.residual.data != nullptr;
      const Elements residual = adds ? load(params.residual, column) : Elements{};
      // The ranks' sum is rounded first, as in the unfused operation, so that both give the same bits.
      Parts parts{};
      TILEWEFT_NO_UNROLL
      for (int part = 0; part < octet_packets; ++part) {
        TILEWEFT_UNROLL  // The parts shift down, because registers cannot be indexed by a loop's counter.
        for (int i = 1; i < octet_packets; ++i) parts[i - 1] = parts[i];
        parts.back() = rounded(sum.receive(packet_index(column, part)));
      }
      const auto total = std::bit_cast<Elements>(parts);
      Octet values;
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = adds ? total[i] + residual[i] : total[i];
      last = rounded(values);
      store(values, params.sum, column);
      add_squares(squares, last);
    }

    ptx::sync_warp();
    squares = sum_over_warp(squares);
    if (ptx::lane_index() == 0) warp_squares[ptx::thread_index() / warp_size] = squares;
    ptx::sync_named(1, row_threads);
    squares = 0;
    TILEWEFT_UNROLL
    for (int warp = 0; warp < row_warps; ++warp) squares += warp_squares[warp];
    const float factor = params.norm.factor(squares);

    TILEWEFT_NO_UNROLL
    for (int column = first; column < columns; column += step) {
      const Elements total = column + step < columns ? load(params.sum, column) : last;
      Octet values = load_weights(params.norm, column);
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) values[i] *= total[i] * factor;
      store(values, params.y, column);
    }
  }

  template <std::size_t Count>
  TILEWEFT_DEVICE static Packed<Type, Count> rounded(const std::array<float, Count>& values) {
    return comm::RunAccess<Count>::template rounded<Type>(values);
  }
};

const KernelTable table{describe<OneShotNorm<DType::f16>>("one_shot_norm_f16"),
                        describe<OneShotNorm<DType::bf16>>("one_shot_norm_bf16"),
                        describe<OneShotNorm<DType::f32>>("one_shot_norm_f32")};

}  // namespace
}  // namespace tileweft::detail::distributed
