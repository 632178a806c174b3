#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "world/barrier.hpp"
#include "world/signals.hpp"
#include "world/sum_patch.hpp"

namespace tileweft::detail {
namespace {

struct BarrierKernel : StreamingKernel {
  using Params = Barrier;
  struct Shared {};
  static constexpr int threads = warp_size;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Signals signals(params.call);
    if (params.kind != Barrier::Kind::closing) {
      signals.announce();
      static_cast<void>(signals.meet());  // The kernels that follow look for themselves.
      if (params.kind == Barrier::Kind::alone && ptx::lane_index() == 0) Signals::finish(params.call);
      return;
    }
    const WorldHandle& world = params.call.world;
    if (!has_failed(world)) {
      for (int peer = ptx::lane_index(); peer < world.size; peer += warp_size) signals.report(peer, 0, 0);
      for (int peer = ptx::lane_index(); peer < world.size && signals.await(peer, 0, 0);) peer += warp_size;
    }
    ptx::sync_warp();
    if (ptx::lane_index() == 0) Signals::finish(params.call);
  }
};

struct NothingKernel : StreamingKernel {
  using Params = Nothing;
  struct Shared {};
  static constexpr int threads = warp_size;

  TILEWEFT_DEVICE static void run(const Params& /*params*/, Shared& /*shared*/) {}
};

struct SumHeaps : StreamingKernel {
  using Params = SumParams;
  struct Shared {};

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    constexpr std::int64_t warps = threads / warp_size;
    const bool valid = !has_failed(params.world);
    const std::int64_t down = ceil_div(params.own.rows, Patch::rows);
    const std::int64_t across = ceil_div(params.own.columns, Patch::columns);
    for (std::int64_t index = ptx::block_index() * warps + ptx::thread_index() / warp_size;
         index < params.own.batches * down * across; index += ptx::block_count() * warps) {
      const Patch patch{.batch = static_cast<int>(index / across / down),
                        .row = static_cast<int>(index / across % down) * Patch::rows,
                        .column = static_cast<int>(index % across) * Patch::columns};
      sum_patch(params, patch, valid, [&](const std::byte* own, int rank) { return params.world.on_rank(own, rank); });
    }
  }
};

const KernelTable table{describe<BarrierKernel>("barrier"), describe<NothingKernel>("nothing"),
                        describe<SumHeaps>("sum_heaps")};

}  // namespace
}  // namespace tileweft::detail
