#include "comm/collectives/sum.hpp"

#include <algorithm>
#include <atomic>
#include <limits>
#include <vector>

#include "cpu/tiles.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/detail/hardware_types.hpp"

namespace tileweft::detail::comm {
namespace {

void sum_on_cpu(const SumParams& params, int threads) {
  const WorldHandle& world = params.world;
  const bool failed = std::atomic_ref(world.own.host->failure).load() != 0;
  const auto add = [&](float first, float second) {
    return params.own.dtype == DType::i32 ? add_as_integers(first, second) : first + second;
  };
  cpu::for_each_window(params.own, threads, [&](const cpu::Window& window) {
    std::vector<float> sums(window.size(), std::numeric_limits<float>::quiet_NaN());
    std::vector<float> term;
    for (int rank = 0; rank < params.terms && !failed; ++rank) {
      cpu::load_tile(params.own.placed_at(params.term_of(rank)), window, rank == 0 ? sums : term);
      if (rank > 0) std::ranges::transform(sums, term, sums.begin(), add);
    }
    cpu::store_tile(sums, window, params.output);
  });
}

}  // namespace

void sum_heaps(const Queue& queue, const SumParams& params) {
  const Matrix& own = params.own;
  if (own.empty()) return;
  if (!queue.device.is_cuda()) return sum_on_cpu(params, queue.processors);
  const std::int64_t rectangles =
      own.batches * ceil_div(own.rows, SumParams::rows) * ceil_div(own.columns, SumParams::columns);
  const std::int64_t pieces = ceil_div(rectangles, StreamingKernel::threads / warp_size);
  queue.launch("sum_heaps",
               {static_cast<int>(std::min<std::int64_t>(pieces, queue.most_blocks(SumParams::blocks_per_sm)))}, params);
}

}  // namespace tileweft::detail::comm
