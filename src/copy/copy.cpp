#include "copy/copy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <limits>

#include "cpu/tiles.hpp"

namespace tileweft::detail {
namespace {

void copy_on_cpu(const Matrix& from, const Matrix& to, const std::uint64_t* failure, int threads) {
  const auto is_healthy = [&] {
    return failure == nullptr || std::atomic_ref(*const_cast<std::uint64_t*>(failure)).load() == 0;
  };
  // Once a world has failed, a peer may be writing to `from`.
  if (from != to && is_healthy()) cpu::copy(from, to, threads);
  if (is_healthy()) return;
  cpu::for_each_window(to, threads, [&](const cpu::Window& window) {
    std::vector<float> tile(window.size(), std::numeric_limits<float>::quiet_NaN());
    cpu::store_tile(tile, window, Output(to));
  });
}

}  // namespace

std::uintptr_t vector_limit(const Matrix& matrix) {
  if (matrix.column_stride != 1) return 0;
  const std::byte* last_row =
      matrix.at(matrix.batch_stride > 0 ? matrix.batches - 1 : 0, matrix.row_stride > 0 ? matrix.rows - 1 : 0, 0);
  const std::uintptr_t end = reinterpret_cast<std::uintptr_t>(last_row) + matrix.columns * size_of(matrix.dtype);
  return end % 16 == 0 ? std::numeric_limits<std::uintptr_t>::max() : end - end % 16 - 15;
}

void copy_matrix(const Queue& queue, const Matrix& from, const Matrix& to, const std::uint64_t* failure) {
  if (to.empty()) return;
  if (!queue.device.is_cuda()) return copy_on_cpu(from, to, failure, queue.processors);

  const Matrix source = to.is_column_major() ? from.transposed() : from;
  const Matrix target = to.is_column_major() ? to.transposed() : to;
  const int per_vector = 16 / size_of(target.dtype);
  const bool read_down = source.is_column_major();
  const bool has_heads = !target.has_aligned_rows();
  const std::int64_t row_vectors = ceil_div(target.columns, per_vector) + (has_heads ? 1 : 0);
  const bool pieces_go_down = read_down || target.rows >= CopyParams::piece_vectors;
  const int piece_rows = read_down ? per_vector : CopyParams::piece_vectors;
  const CopyParams params{
      .from = source,
      .to = target,
      .read_down = read_down,
      .from_limit = vector_limit(read_down ? source.transposed() : source),
      .down = static_cast<int>(pieces_go_down ? ceil_div(target.rows, piece_rows) : target.rows),
      .across = static_cast<int>(pieces_go_down ? row_vectors : ceil_div(row_vectors, CopyParams::piece_vectors)),
      .pieces_go_down = pieces_go_down,
      .has_heads = has_heads,
      .failure = failure,
      .is_in_place = from == to};
  const auto launch = [&](std::string_view way, std::int64_t blocks) {
    const std::string kernel = fmt::format("copy_{}_{}bit", way, 8 * size_of(target.dtype));
    const std::int64_t resident = queue.most_blocks(find_kernel(kernel).blocks_per_sm);
    queue.launch(kernel, {.blocks = static_cast<int>(std::min(blocks, resident))}, params);
  };
  if (read_down ? has_heads : target.column_stride != 1) {
    return launch("squares", target.batches * ceil_div(target.rows, CopyParams::side) *
                                 ceil_div(target.columns, CopyParams::side));
  }
  launch(read_down ? "transposed" : "rows",
         ceil_div(target.batches * params.down * params.across, StreamingKernel::threads));
}

}  // namespace tileweft::detail
