#include "comm/collectives/barrier.hpp"
#include "comm/collectives/kernel/sum_rectangle.hpp"
#include "comm/nccl/phase.hpp"
#include "comm/signals.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"

namespace tileweft::detail::comm {
namespace {

struct BarrierKernel : StreamingKernel {
  using Params = Barrier;
  struct Shared {};
  static constexpr int threads = warp_size;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Signals signals(params.call);
    if (params.kind != Barrier::Kind::closing) {
      signals.announce();
      static_cast<void>(signals.meet());  // The kernels that follow check for a failure themselves.
      if (params.kind == Barrier::Kind::alone && ptx::lane_index() == 0) Signals::finish(params.call);
      return;
    }
    signals.barrier(0);
    if (ptx::lane_index() == 0) Signals::finish(params.call);
  }
};

struct BracketKernel : StreamingKernel {
  using Params = Bracket;
  struct Shared {};
  static constexpr int threads = warp_size;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const WorldHandle& world = params.call.world;
    const Segment& own = world.own;
    if (ptx::lane_index() != 0) return;
    adopt(own, ptx::load_relaxed(own.host->failure));
    const std::uint64_t number = *params.exchanges + 1;
    if (params.kind == Bracket::Kind::checking) return check(params, number);
    const bool opens = params.kind == Bracket::Kind::opening;
    if (opens) {
      params.headers[world.first_rank + world.rank] = {arrival_word(number, params.call.signature),
                                                       ptx::load_relaxed(own.control->failure)};
    } else {
      *params.exchanges = number;
    }
    ptx::store_relaxed(own.host->phase, Phase{2 * number - (opens ? 1 : 0), params.call.operation}.pack());
  }

  TILEWEFT_DEVICE static void adopt(const Segment& own, std::uint64_t failure) {
    if (failure == 0) return;
    ptx::expect_races();
    ptx::store_relaxed(own.control->failure, failure);
    if (ptx::load_relaxed(own.host->failure) == 0) ptx::store_relaxed(own.host->failure, failure);
  }

  /// A failure that another domain already has comes first, so that all ranks give one cause.
  TILEWEFT_DEVICE static void check(const Params& params, std::uint64_t number) {
    const WorldHandle& world = params.call.world;
    int odd_rank = -1;
    TILEWEFT_NO_UNROLL
    for (int peer = params.ranks - 1; peer >= 0; --peer) {
      if (peer / world.size == world.first_rank / world.size) continue;
      adopt(world.own, params.headers[peer].failure);
      if (params.headers[peer].arrival != arrival_word(number, params.call.signature)) odd_rank = peer;
    }
    if (odd_rank >= 0)
      Waiter{world, params.call.operation, number}.fail(Failure::Cause::mismatch, odd_rank - world.first_rank);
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
  static constexpr int blocks_per_sm = Params::blocks_per_sm;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    constexpr std::int64_t warps = threads / warp_size;
    const Matrix& own = params.own;
    const int terms = has_failed(params.world) ? 0 : params.terms;
    const std::int64_t down = ceil_div(own.rows, Params::rows);
    const std::int64_t across = ceil_div(own.columns, Params::columns);
    for (std::int64_t index = ptx::block_index() * warps + ptx::thread_index() / warp_size;
         index < own.batches * down * across; index += ptx::block_count() * warps) {
      const auto batch = static_cast<int>(index / across / down);
      const int top = static_cast<int>(index / across % down) * Params::rows;
      const int left = static_cast<int>(index % across) * Params::columns;
      const Rectangle area{batch, top, left, std::min(int{Params::rows}, static_cast<int>(own.rows) - top),
                           std::min(int{Params::columns}, static_cast<int>(own.columns) - left)};
      sum_rectangle(
          own, area, params.lanes_go_down, terms, [&](int rank) { return params.term_of(rank); },
          [&](const Octet& sums, int row, int column) { store_neighbours(sums, params.output, batch, row, column); });
    }
  }
};

const KernelTable table{describe<BarrierKernel>("barrier"), describe<BracketKernel>("bracket"),
                        describe<NothingKernel>("nothing"), describe<SumHeaps>("sum_heaps")};

}  // namespace
}  // namespace tileweft::detail::comm
