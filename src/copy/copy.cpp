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

void copy_matrix(const Queue& queue, const Matrix& from, const Matrix& to, const std::uint64_t* failure) {
  if (to.empty()) return;
  if (!queue.device.is_cuda()) return copy_on_cpu(from, to, failure, queue.processors);

  const Matrix source = to.is_column_major() ? from.transposed() : from;
  const Matrix target = to.is_column_major() ? to.transposed() : to;
  const bool vectors = source.is_whole_vectors() && target.is_whole_vectors();
  const std::int64_t bytes = target.batches * target.rows * target.columns * size_of(target.dtype);
  const std::int64_t pieces =
      vectors ? ceil_div(bytes / 16, CopyParams::run_vectors)
              : target.batches * ceil_div(target.rows, CopyParams::side) * ceil_div(target.columns, CopyParams::side);
  queue.launch(vectors ? "copy_vectors" : fmt::format("copy_squares_{}bit", 8 * size_of(target.dtype)),
               StreamingKernel::grid_for(pieces, queue.processors),
               CopyParams{.from = source,
                          .to = target,
                          .read_down = source.is_column_major(),
                          .failure = failure,
                          .is_in_place = from == to});
}

}  // namespace tileweft::detail
