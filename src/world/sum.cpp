#include "world/sum.hpp"

#include <algorithm>
#include <atomic>
#include <functional>
#include <limits>
#include <vector>

#include "cpu/tiles.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/detail/hardware_types.hpp"

namespace tileweft::detail {
namespace {

void sum_on_cpu(const SumParams& params, int threads) {
  const WorldHandle& world = params.world;
  const bool failed = std::atomic_ref(world.own.host->failure).load() != 0;
  cpu::for_each_window(params.own, threads, [&](const cpu::Window& window) {
    // Adding to -0 changes no value, not even a zero's sign.
    std::vector<float> sums(window.size(), failed ? std::numeric_limits<float>::quiet_NaN() : -0.0F);
    std::vector<float> term;
    for (int rank = 0; rank < world.size && !failed; ++rank) {
      cpu::load_tile(params.own.placed_at(world.on_rank(params.own.data, rank)), window, term);
      std::ranges::transform(sums, term, sums.begin(), std::plus());
    }
    cpu::store_tile(sums, window, params.output);
  });
}

}  // namespace

void sum_heaps(const Queue& queue, const SumParams& params) {
  const Matrix& own = params.own;
  if (own.empty()) return;
  if (!queue.device.is_cuda()) return sum_on_cpu(params, queue.processors);
  const std::int64_t patches = own.batches * ceil_div(own.rows, Patch::rows) * ceil_div(own.columns, Patch::columns);
  const std::int64_t pieces = ceil_div(patches, StreamingKernel::threads / warp_size);
  queue.launch("sum_heaps", StreamingKernel::grid_for(pieces, queue.processors), params);
}

}  // namespace tileweft::detail
