#include "kernels/gemm_loop_sm90.hpp"
#include "kernels/store_sink.hpp"
#include "parallel/call_courier.hpp"
#include "parallel/gather_params.hpp"
#include "parallel/warp_copy.hpp"

namespace tileweft::detail {
namespace {

/// Couriers push this rank's shard to its peers, while the loader waits, tile by tile, for theirs.
struct Gather : LocalPattern {
  using Params = GatherParams;
  static constexpr std::string_view name = Params::name;
  static constexpr int producer_registers = 72;
  static constexpr int consumer_registers = 216;

  struct Shared {
    Strips strips;
    bool spoiled;  ///< The loader has given up on a peer.
  };

  class Source {
   public:
    TILEWEFT_DEVICE Source(const Params& params, Shared& shared)
        : params_(params), shared_(shared), signals_(params.call) {}

    TILEWEFT_DEVICE void wait_until_ready(const Tile& tile) {
      const int begin = params_.gathers_a ? tile.row : tile.column;
      const int end = begin + (params_.gathers_a ? Hopper::rows : tile.columns);
      const int batch = params_.plan.batches > 1 ? tile.batch : 0;
      receive(params_.plan.parcels_until(params_.call.world.rank, batch, begin, end));
    }

    /// The call must not end while a peer still writes to this heap, even rows that no tile needs.
    TILEWEFT_DEVICE void finish() {
      if (ptx::block_index() == 0) receive(params_.plan.parcels());
    }

   private:
    TILEWEFT_DEVICE void receive(int parcels) {
      if (parcels <= received_) return;
      const GatherPlan& plan = params_.plan;
      bool arrived = true;
      while (received_ < parcels) {
        const int sender = (params_.call.world.rank + plan.parcel(received_).distance) % plan.ranks;
        const int end = std::min(parcels, (received_ / plan.chunks + 1) * plan.chunks);
        // A worker's report covers its earlier parcels, so only each one's last is looked at.
        TILEWEFT_NO_UNROLL
        for (int next = std::max(received_, end - plan.workers) + ptx::lane_index(); next < end; next += warp_size) {
          arrived = arrived && signals_.await(sender, next % plan.workers, next / plan.workers);
        }
        received_ = end;
      }
      if (!arrived) shared_.spoiled = true;
      ptx::sync_warp();
      ptx::fence_global_for_tma();
    }

    const Params& params_;
    Shared& shared_;
    Signals signals_;
    int received_ = 0;
  };

  struct Sink : StoreSink {
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : StoreSink(params.store, shared.pattern.strips[warp]), shared_(shared.pattern) {}

    template <int Columns>
    TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
      StoreSink::write(slab, tile, row, shared_.spoiled);
    }

   private:
    const Shared& shared_;
  };

  struct Courier : CallCourier {
    TILEWEFT_DEVICE static void open(const Params& /*params*/, Shared& shared) { shared.spoiled = false; }

    TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/, int warp) {
      const GatherPlan& plan = params.plan;
      const WorldHandle& world = params.call.world;
      const Signals signals(params.call);
      const int worker = warp * ptx::block_count() + ptx::block_index();
      if (worker == 0) signals.announce();
      if (!signals.meet()) return;

      const int first_row = plan.rows.begin(world.rank);
      const std::int64_t shard_bytes = (plan.rows.end(world.rank) - first_row) * plan.row_bytes;
      TILEWEFT_NO_UNROLL
      for (int number = worker, step = 0; number < plan.parcels(); number += plan.workers, ++step) {
        const auto [batch, distance, chunk] = plan.parcel(number);
        const int peer = (world.rank + world.size - distance) % world.size;
        const std::int64_t offset = std::int64_t{chunk} * plan.chunk_bytes;
        const std::int64_t bytes = std::min(std::int64_t{plan.chunk_bytes}, shard_bytes - offset);
        const std::byte* from =
            world.own.heap + ((std::int64_t{batch} * plan.rows.size() + first_row) * plan.row_bytes + offset);
        warp::copy(reinterpret_cast<Vector*>(world.on_rank(from, peer)), reinterpret_cast<const Vector*>(from),
                   static_cast<int>(std::max<std::int64_t>(bytes, 0) / sizeof(Vector)));
        if (ptx::lane_index() == 0) signals.report(peer, worker, step);
        ptx::sync_warp();
      }
    }
  };
};

// The gathered operand is always K-major.
constexpr std::array forms{TileForm{256}, TileForm{256, Major::k, Major::mn}, TileForm{256, Major::mn, Major::k}};
const KernelTable table = gemm_table<Gather, forms>();

}  // namespace
}  // namespace tileweft::detail
