#pragma once

#include "kernels/gemm_pattern.hpp"
#include "kernels/sink_lane.hpp"
#include "parallel/scatter_courier.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/reduce.hpp"

namespace tileweft::detail {

/// Consumers store each finished tile in this rank's term, or in other ranks' heaps. One spare warp reports the tiles.
/// The other two may carry parcels, as the consumers do once they have no more tiles.
template <Tier T>
struct Scatter : LocalPattern {
  using Params = ScatterParams;
  using Epilogue = Params::Epilogue;
  static constexpr std::string_view name = Params::name;
  static constexpr bool has_couriers = true;
  static constexpr bool halves = false;
  static constexpr bool idle_clusters = true;
  static constexpr int producer_registers = 120;
  static constexpr int consumer_registers = 192;

  struct Shared {
    Mbarrier may_write;  ///< The last tile has been reported.
    Mbarrier written;    ///< Every consumer has stored its part of a tile.
    bool may_send;
  };

  class Sink {
   public:
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : params_(params),
          shared_(shared.pattern),
          strips_(shared.strips[warp]),
          stopwatch_(params.route.relay.trace) {}

    template <int Columns>
    TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
      if (row == tile.row) stopwatch_.lap(Activity::compute, row, tile.column);
      const int columns = slab.finish(params_.term, params_.alpha, tile, row);
      ptx::wait(shared_.may_write, parity_);
      parity_ ^= 1;
      if (shared_.may_send && columns > 0) send(slab, tile, row, columns);
      ptx::sync_warp();
      if (ptx::lane_index() == 0) ptx::arrive(shared_.written);
      ptx::sync_warp();
      if (row == tile.row)
        stopwatch_.lap(params_.epilogue == Epilogue::keeps ? Activity::store : Activity::send, row, tile.column);
    }

    TILEWEFT_DEVICE void finish() const {}

   private:
    static constexpr int vectors = Strip::vectors_per_line;
    static constexpr int lines_at_once = warp_size / vectors;
    static constexpr int passes = Hopper::warp_rows / lines_at_once;
    using Targets = std::array<std::byte*, passes>;

    // The masks show the compiler that these are small, which saves it a dozen registers of swizzled addresses.
    TILEWEFT_DEVICE static int place_in_line() { return sink_lane<T>() & (vectors - 1); }
    TILEWEFT_DEVICE static int line_of(int pass) {
      return pass * lines_at_once + (sink_lane<T>() & (warp_size - 1)) / vectors;
    }

    /// Ordinary stores, because a slab's rows may have several owners, and a link takes them from any GPU.
    template <int Columns>
    TILEWEFT_DEVICE void send(Slab<Columns>& slab, const Tile& tile, int row, int columns) {
      const DType dtype = params_.term.matrix.dtype;
      const int first = place_in_line() * int{sizeof(Vector)} / size_of(dtype);
      Targets targets{};
      TILEWEFT_UNROLL
      for (int pass = 0; pass < passes; ++pass)
        targets[pass] = target(tile.batch, row + line_of(pass), tile.column + first);
      // Every lane has read a strip before any passes the next strip's sync, so two strips need no other.
      slab.emit(
          dtype, columns, [&]() -> Strip& { return strips_[turn_ ^= 1]; },
          [&](Strip& strip, int column, int /*width*/) {
            ptx::sync_warp();
            if (column + first < columns) store(strip, targets, column * size_of(dtype));
          },
          sink_lane<T>());
    }

    /// Stores this lane's vectors of a strip, `offset` after their targets.
    TILEWEFT_DEVICE void store(Strip& strip, const Targets& targets, std::int64_t offset) const {
      const WorldHandle& world = params_.route.relay.call.world;
      const auto for_each_vector = [&](std::int64_t shift, const auto& action) {
        TILEWEFT_UNROLL
        for (int pass = 0; pass < passes; ++pass) {
          if (targets[pass] == nullptr) continue;
          action(*reinterpret_cast<Vector*>(targets[pass] + shift), strip.vector(line_of(pass), place_in_line()));
        }
      };
      const auto assign = [](Vector& to, const Vector& value) { to = value; };
      if (params_.epilogue < Epilogue::pushes_to_all) return for_each_vector(offset, assign);
      TILEWEFT_NO_UNROLL
      for (int place = world.rank; place < world.rank + world.size; ++place) {
        const std::int64_t shift =
            params_.route.relay.heap_of(place < world.size ? place : place - world.size) - world.own.heap + offset;
        if (params_.epilogue == Epilogue::pushes_to_all) {
          for_each_vector(shift, assign);
        } else if (params_.loop.keeps_integers) {
          for_each_vector(shift, [](Vector& to, const Vector& value) { ptx::add_integers(to, value); });
        } else {
          for_each_vector(shift, [](Vector& to, const Vector& value) { ptx::add_floats(to, value); });
        }
      }
    }

    /// An element's place in this rank's term, or in its owner's heap. It is null below the last row.
    [[nodiscard]] TILEWEFT_DEVICE std::byte* target(int batch, int row, int column) const {
      const Delivery& route = params_.route;
      if (row >= route.rows) return nullptr;
      if (params_.epilogue != Epilogue::pushes_to_owners) return params_.term.matrix.at(batch, row, column);
      const int owner = route.split.owner(row);
      return route.relay.call.world.on_rank(params_.term.matrix.at(batch, row - route.split.begin(owner), column),
                                            owner);
    }

    const Params& params_;
    Shared& shared_;
    StripPair& strips_;
    Stopwatch stopwatch_;
    int parity_ = 0;
    int turn_ = 0;
  };

  struct Courier : LocalPattern::Courier {
    TILEWEFT_DEVICE static void open(const Params& params, Shared& shared) {
      ptx::init(shared.may_write, 1);
      ptx::init(shared.written, Hopper::consumer_warps);
      if (!params.route.relay.runs_beside) return;
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
    }

    TILEWEFT_DEVICE static void run(const Params& params, Shared& shared, int warp) {
      if (warp == 0) return report_tiles(params, shared);
      if constexpr (T == Tier::sm90) carry_parcels<ScatterCourier>(params.route, leg_of_spare(params, warp));
    }

    TILEWEFT_DEVICE static void assist(const Params& params, Shared& /*shared*/) {
      const RelayParams& relay = params.route.relay;
      const int warp = ptx::thread_index() / warp_size;
      int leg =
          cluster_of<T>(params.loop) >= params.loop.schedule.clusters ? relay.leg_in_turn(warp) : relay.assisted_leg;
      if (T != Tier::sm90 && warp < warps_per_warpgroup)
        leg = warp < 2 ? int{leg_count} : leg_of_spare(params, warp - 1);
      carry_parcels<ScatterCourier>(params.route, leg);
    }

    TILEWEFT_DEVICE static void close(const Params& params) { Relay::close(params.route.relay); }
  };

  TILEWEFT_DEVICE static int leg_of_spare(const Params& params, int warp) {
    return params.route.relay.leg_of_spare((warp - 1) * ptx::block_count() + ptx::block_index());
  }

  /// A release at system scope waits for the stores before it to land. Here that holds up no consumer.
  TILEWEFT_DEVICE static void report_tiles(const Params& params, Shared& shared) {
    const Relay relay(params.route.relay);
    if (ptx::block_index() == 0) relay.announce();
    const bool may_send = params.epilogue == Epilogue::keeps ? relay.is_healthy() : relay.meet();
    if (ptx::lane_index() == 0) shared.may_send = may_send;
    int step = 0;
    for (Scheduler tiles = tiles_of<T, idle_clusters>(params.loop); tiles != Scheduler::end(); ++tiles, ++step) {
      if (ptx::lane_index() == 0) ptx::arrive(shared.may_write);
      ptx::wait(shared.written, step % 2);
      ptx::sync_warp();
      if (may_send) relay.report_to_all(ptx::block_index(), step);
    }
  }
};

}  // namespace tileweft::detail
