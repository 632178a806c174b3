#pragma once

#include "distributed/gemm/gather/comm_warp.hpp"
#include "kernels/epilogue/store.hpp"
#include "kernels/mainloop/config.hpp"

namespace tileweft::detail::distributed {

/// Couriers bring the other ranks' shards, while the loader waits, tile by tile, for the rows that it needs.
template <Tier T>
struct Gather : LocalPattern {
  using Params = GatherParams;
  static constexpr std::string_view name = Params::name;
  static constexpr bool has_couriers = true;
  static constexpr int producer_registers = 88;
  static constexpr int consumer_registers = 208;

  struct Shared {
    bool spoiled;  ///< The loader has given up on a peer.
  };

  class Source {
   public:
    TILEWEFT_DEVICE Source(const Params& params, Shared& shared)
        : params_(params),
          route_(params.route),
          shared_(shared),
          relay_(route_.relay),
          stopwatch_(route_.relay.trace) {}

    TILEWEFT_DEVICE void wait_until_ready(const Tile& tile) {
      const int begin = params_.gathers_a ? tile.row : tile.column;
      const int end =
          std::min(begin + (params_.gathers_a ? Hopper::rows : tile.columns), static_cast<int>(route_.whole.rows));
      stopwatch_.restart();
      if (route_.chunks > 0 && begin < end && !await_rows(route_.whole.batches > 1 ? tile.batch : 0, begin, end))
        shared_.spoiled = true;
      stopwatch_.lap(comm::Activity::wait, tile.row, tile.column);
      ptx::sync_warp();
      if constexpr (T == Tier::sm90) ptx::fence_global_for_tma();
    }

   private:
    /// If K is split, even the first tiles wait. Clusters that started one by one would never again share operands in
    /// L2, which costs a quarter of their speed, so all wait for the whole panel.
    [[nodiscard]] TILEWEFT_DEVICE bool await_panel(int batch, int row) {
      const int height = params_.loop.schedule.order.panel_width.value() * wide_cell_side;
      const int begin = row / height * height;
      if (batch == last_batch_ && begin == last_panel_) return true;
      last_batch_ = batch;
      last_panel_ = begin;
      const int last = begin + std::min(int{height}, static_cast<int>(route_.whole.rows) - begin) - 1;
      return await_run({batch, 1, begin / route_.chunk_rows},
                       {batch, route_.relay.call.world.size - 1, last / route_.chunk_rows});
    }

    [[nodiscard]] TILEWEFT_DEVICE bool await_rows(int batch, int begin, int end) {
      if (route_.splits_k) return await_panel(batch, begin);
      const WorldHandle& world = route_.relay.call.world;
      const comm::Split<int>& split = route_.split;
      bool arrived = true;
      TILEWEFT_NO_UNROLL
      for (int owner = split.owner(begin); owner < world.size && split.begin(owner) < end; ++owner) {
        if (owner == world.rank) continue;
        const auto holding = [&](int row) {
          return Gathering::Parcel{batch, (owner + world.size - world.rank) % world.size,
                                   (row - split.begin(owner)) / route_.chunk_rows};
        };
        arrived = arrived &&
                  await_run(holding(std::max(begin, split.begin(owner))), holding(std::min(end, split.end(owner)) - 1));
      }
      return arrived;
    }

    /// For these two and the parcels between them, on their last leg.
    [[nodiscard]] TILEWEFT_DEVICE bool await_run(Gathering::Parcel first, Gathering::Parcel last) const {
      const WorldHandle& world = route_.relay.call.world;
      const Leg leg = route_.relay.parcels[1] > 0 ? Leg::receive : Leg::send;
      return Relay::await_all(route_.number(leg, first), route_.number(leg, last) + 1, [&](int number) {
        const int distance = leg == Leg::send ? route_.parcel(leg, number).distance : 0;
        return relay_.await_parcel((world.rank + distance) % world.size, leg, number);
      });
    }

    const Params& params_;
    const Gathering& route_;
    Shared& shared_;
    Relay relay_;
    Stopwatch stopwatch_;
    int last_batch_ = -1;
    int last_panel_ = 0;
  };

  class Sink : public StoreSink<T> {
   public:
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : StoreSink<T>(params.store, shared.strips[warp]),
          shared_(shared.pattern),
          stopwatch_(params.route.relay.trace) {}

    template <int Columns>
    TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
      if (row == tile.row) stopwatch_.lap(comm::Activity::compute, row, tile.column);
      StoreSink<T>::write(slab, tile, row, shared_.spoiled);
      if (row == tile.row) stopwatch_.lap(comm::Activity::store, row, tile.column);
    }

    /// The call ends in a signal.
    TILEWEFT_DEVICE static void finish() {
      if constexpr (T == Tier::sm90) ptx::tma_wait_until_stored();
    }

   private:
    const Shared& shared_;
    Stopwatch stopwatch_;
  };

  struct Courier : LocalPattern::Courier {
    TILEWEFT_DEVICE static void open(const Params& /*params*/, Shared& shared) { shared.spoiled = false; }

    TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/, int warp) {
      const int number = warp * ptx::block_count() + ptx::block_index();
      if (number == 0) comm::Signals(params.route.relay.call).announce();
      carry_parcels<GatherCourier>(params.route, params.route.relay.leg_of_spare(number));
    }

    TILEWEFT_DEVICE static void close(const Params& params) { Relay::close(params.route.relay); }
  };
};

}  // namespace tileweft::detail::distributed
