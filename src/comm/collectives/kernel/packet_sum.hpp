#pragma once

#include <bit>

#include "comm/signals.hpp"
#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/packet.hpp"

namespace tileweft::detail::comm {

/// A thread's part in an all-reduce of one hop, with no fence and no handshake. It sends a packet to every rank's
/// inbox, and sums the packets that arrive in its own. A packet's flags encode the call's number and signature, so a
/// rank that makes a different call is detected.
///
/// An inbox slot is reused two calls later. By then its owner has begun the call in between, so it has cleared the
/// slot. `Depth` ranks are polled together.
template <DType Type, int Depth = 8>
class PacketSum {
 public:
  static constexpr int count = 8 / size_of(Type);  ///< Elements in a packet.
  using Group = Packed<Type, count>;
  using Sums = std::array<float, count>;
  using Inboxes = std::array<Packet*, Depth>;

  TILEWEFT_DEVICE explicit PacketSum(const Call& call, int slot_packets)
      : call_(call), slot_packets_(slot_packets), signals_(call), is_valid_(!has_failed(call.world)) {}

  /// Block-wide. Once all threads have read the call's number, one warp, which has no packets, advances it.
  TILEWEFT_DEVICE void begin(bool is_signal_warp) const {
    ptx::sync_block();
    if (!is_signal_warp) return;
    if (ptx::lane_index() == 0) Signals::finish(call_);
    if (ptx::block_index() == 0) signals_.announce<false>();  // A peer in another kind of call waits for this.
  }

  /// For `send`. Loading these alongside the data saves half a microsecond.
  [[nodiscard]] TILEWEFT_DEVICE Inboxes nearest_inboxes() const { return inboxes_from(0); }

  TILEWEFT_DEVICE void send(Inboxes inboxes, int index, Group own) const {
    if (!is_valid_) return;
    const WorldHandle& world = call_.world;
    const auto halves = std::bit_cast<std::array<std::uint32_t, 2>>(own);
    const Packet packet{{own_flag() | halves[0], own_flag() | halves[1]}};
    const std::int64_t place = place_of(index) + world.rank * slot_packets_;
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < world.size; first += Depth) {
      if (first > 0) inboxes = inboxes_from(first);
      TILEWEFT_UNROLL
      for (int i = 0; i < Depth; ++i) {
        if (first + i < world.size) ptx::store_packet(inboxes[i][place], packet);
      }
    }
  }

  /// The sums of what the ranks sent with this index, in rank order. They are NaN once the world has failed.
  TILEWEFT_DEVICE Sums receive(int index) {
    Sums sums;
    sums.fill(-0.0F);
    for (int rank = 0; rank < call_.world.size && is_valid_; rank += Depth)
      is_valid_ = add_ranks(call_.world.own.inbox + place_of(index), rank, sums);
    if (!is_valid_) sums.fill(float{not_a_number});
    return sums;
  }

 private:
  /// The inboxes of up to `Depth` ranks, starting `first + 1` ranks after this one.
  [[nodiscard]] TILEWEFT_DEVICE Inboxes inboxes_from(int first) const {
    const WorldHandle& world = call_.world;
    Inboxes inboxes{};
    TILEWEFT_UNROLL
    for (int i = 0; i < Depth; ++i) {
      const int peer = world.rank + 1 + first + i;
      if (first + i < world.size) inboxes[i] = world.segments[peer < world.size ? peer : peer - world.size].inbox;
    }
    return inboxes;
  }

  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t own_flag() const {
    return (call_.signature + 2 * signals_.number()) << 32U | std::uint64_t{1} << 32U;
  }

  /// Where in an inbox rank 0's packet with this index goes.
  [[nodiscard]] TILEWEFT_DEVICE std::int64_t place_of(int index) const {
    return call_.world.arrival_slot(signals_.number(), 0) * slot_packets_ + index;
  }

  /// Adds the terms of the ranks from `first` on, up to `Depth` of them.
  TILEWEFT_DEVICE bool add_ranks(Packet* inbox, int first, Sums& sums) const {
    const int ranks = std::min(call_.world.size - first, Depth);
    const auto slot = [&](int i) -> Packet& { return inbox[std::int64_t{first + i} * slot_packets_]; };
    std::array<Packet, Depth> packets{};

    const auto first_missing = [&] {
      TILEWEFT_UNROLL
      for (int i = 0; i < Depth; ++i) {
        if (i == 0 || i < ranks) packets[i] = ptx::load_packet(slot(i));
      }
      int missing = Depth;
      TILEWEFT_UNROLL
      for (int i = Depth - 1; i >= 0; --i) {
        if (i < ranks && (packets[i].words[0] == 0 || packets[i].words[1] == 0)) missing = i;
      }
      return missing;
    };
    // Each poll of a wait with a deadline is slower, and ranks that keep in step need only a few polls.
    int missing = Depth;
    TILEWEFT_NO_UNROLL
    for (int polls = 0; polls < 8 && (polls == 0 || missing < Depth); ++polls) missing = first_missing();
    while (missing < Depth) {
      const int awaited = missing;
      if (!signals_.until(first + awaited, [&] { return (missing = first_missing()) != awaited; })) return false;
    }

    int mismatched_rank = -1;
    TILEWEFT_UNROLL
    for (int i = 0; i < Depth; ++i) {
      if (i >= ranks) break;
      const auto [low, high] = packets[i].words;
      if ((low ^ own_flag()) >> 32U != 0) mismatched_rank = first + i;
      const auto term =
          std::bit_cast<Group>(std::array{static_cast<std::uint32_t>(low), static_cast<std::uint32_t>(high)});
      TILEWEFT_UNROLL
      for (int j = 0; j < count; ++j) sums[j] += term[j];
      ptx::store_packet(slot(i), {});
    }
    if (mismatched_rank >= 0) signals_.disagree_with(mismatched_rank);
    return mismatched_rank < 0;
  }

  const Call& call_;
  int slot_packets_;
  Signals signals_;
  bool is_valid_;
};

}  // namespace tileweft::detail::comm
