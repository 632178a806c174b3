#include "comm/collectives/kernel/run_access.hpp"
#include "comm/signals.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/packet.hpp"

namespace tileweft::detail::comm {
namespace {

/// An all-reduce in one hop, with no fence and no handshake. Each thread sends a packet to every rank's inbox, and sums
/// the packets that arrive in its own. A packet's flags encode the call's number and signature, so a rank that makes a
/// different call is detected.
///
/// An inbox slot is reused two calls later. By then its owner has begun the call in between, so it has cleared the
/// slot.
template <DType Type>
struct OneShot {
  using Params = OneShotParams;
  struct Shared {};
  static constexpr int threads = Params::packet_threads + warp_size;
  static constexpr int blocks_per_sm = 1;

  static constexpr int count = 8 / size_of(Type);
  static constexpr int depth = 8;  ///< Ranks that are polled together.
  using Access = RunAccess<count>;
  using Group = Packed<Type, count>;
  using Inboxes = std::array<Packet*, depth>;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const WorldHandle& world = params.call.world;
    const int first = ptx::block_index() * Params::packet_threads + ptx::thread_index();
    const int stride = ptx::block_count() * Params::packet_threads;
    const bool is_signal_warp = ptx::thread_index() >= Params::packet_threads;
    const bool has_packets = !is_signal_warp && first < params.packets;
    const Access from(Run::all_of(params.from));
    const Signals signals(params.call);
    Group own = has_packets ? from.template load<Type>(first) : Group{};
    bool is_valid = !has_failed(world);
    const Inboxes nearest = inboxes_from(world, 0);  // Loading these alongside the data saves half a microsecond.

    // Once all threads have read the call's number, the signal warp may advance it.
    ptx::sync_block();
    if (is_signal_warp) {
      if (ptx::lane_index() == 0) Signals::finish(params.call);
      if (ptx::block_index() == 0) signals.announce<false>();  // A peer in another kind of call waits for this.
    }
    if (!has_packets) return;

    const Access to(Run::all_of(params.to));
    const std::uint64_t flag = (params.call.signature + 2 * signals.number()) << 32U | std::uint64_t{1} << 32U;
    for (int index = first; index < params.packets; index += stride) {
      const std::int64_t place = world.arrival_slot(signals.number(), 0) * params.slot_packets + index;
      if (is_valid) send(world, nearest, place + world.rank * params.slot_packets, own, flag);
      typename Access::Values sums;
      sums.fill(-0.0F);
      for (int rank = 0; rank < world.size && is_valid; rank += depth)
        is_valid = add_ranks(params, signals, world.own.inbox + place, rank, flag, sums);
      if (!is_valid) sums.fill(float{not_a_number});
      to.store(index, Access::template rounded<Type>(sums));
      if (index + stride < params.packets) own = from.template load<Type>(index + stride);
    }
  }

  /// The inboxes of up to `depth` ranks, starting `first + 1` ranks after this one.
  TILEWEFT_DEVICE static Inboxes inboxes_from(const WorldHandle& world, int first) {
    Inboxes inboxes{};
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      const int peer = world.rank + 1 + first + i;
      if (first + i < world.size) inboxes[i] = world.segments[peer < world.size ? peer : peer - world.size].inbox;
    }
    return inboxes;
  }

  TILEWEFT_DEVICE static void send(const WorldHandle& world, Inboxes inboxes, std::int64_t place, Group own,
                                   std::uint64_t flag) {
    const auto halves = std::bit_cast<std::array<std::uint32_t, 2>>(own);
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < world.size; first += depth) {
      if (first > 0) inboxes = inboxes_from(world, first);
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (first + i < world.size) ptx::store_packet(inboxes[i][place], {{flag | halves[0], flag | halves[1]}});
      }
    }
  }

  /// Adds the terms of the ranks from `first` on, up to `depth` of them.
  TILEWEFT_DEVICE static bool add_ranks(const Params& params, const Signals& signals, Packet* inbox, int first,
                                        std::uint64_t flag, Access::Values& sums) {
    const int ranks = std::min(params.call.world.size - first, int{depth});
    const auto slot = [&](int i) -> Packet& { return inbox[std::int64_t{first + i} * params.slot_packets]; };
    std::array<Packet, depth> packets{};

    const auto first_missing = [&] {
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (i == 0 || i < ranks) packets[i] = ptx::load_packet(slot(i));
      }
      int missing = depth;
      TILEWEFT_UNROLL
      for (int i = depth - 1; i >= 0; --i) {
        if (i < ranks && (packets[i].words[0] == 0 || packets[i].words[1] == 0)) missing = i;
      }
      return missing;
    };
    // Each poll of a wait with a deadline is slower, and ranks that keep in step need only a few polls.
    int missing = depth;
    TILEWEFT_NO_UNROLL
    for (int polls = 0; polls < 8 && (polls == 0 || missing < depth); ++polls) missing = first_missing();
    while (missing < depth) {
      const int awaited = missing;
      if (!signals.until(first + awaited, [&] { return (missing = first_missing()) != awaited; })) return false;
    }

    int mismatched_rank = -1;
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (i >= ranks) break;
      const auto [low, high] = packets[i].words;
      if ((low ^ flag) >> 32U != 0) mismatched_rank = first + i;
      const auto term =
          std::bit_cast<Group>(std::array{static_cast<std::uint32_t>(low), static_cast<std::uint32_t>(high)});
      TILEWEFT_UNROLL
      for (int j = 0; j < count; ++j) sums[j] += term[j];
      ptx::store_packet(slot(i), {});
    }
    if (mismatched_rank >= 0) signals.disagree_with(mismatched_rank);
    return mismatched_rank < 0;
  }
};

const KernelTable table{describe<OneShot<DType::f16>>("one_shot_f16"), describe<OneShot<DType::bf16>>("one_shot_bf16"),
                        describe<OneShot<DType::f32>>("one_shot_f32")};

}  // namespace
}  // namespace tileweft::detail::comm
