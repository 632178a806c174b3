#pragma once

#include <cstdint>

#include "tileweft/detail/ptx/thread.hpp"
#include "tileweft/detail/waiter.hpp"

namespace tileweft::detail::comm {

/// A thread's access to the signals of one call, which goes through these stages on every rank:
///
///     announce         one warp of the grid tells every rank the call's number and signature
///     meet             a warp waits for every rank's announcement, before it touches a peer's heap
///     report, await    a release store of a rising step number to a channel, and the acquiring poll for it
///     finish           each block counts itself, and the last one advances the call's number and the epoch
///
/// At least one warp must `meet`. Steps are added to the epoch, so no signal is ever cleared. Every wait ends at the
/// world's deadline or when the world fails. A warp whose `meet` fails must neither write to a peer nor report, so that
/// a report always means that its data is valid.
class Signals {
 public:
  TILEWEFT_DEVICE explicit Signals(const Call& call)
      : call_(call), number_(call.world.own.control->calls + 1), epoch_(call.world.own.control->epoch) {}

  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t number() const { return number_; }

  /// Warp-wide: tells every rank that this rank has begun the call. With `Publishes` the store is a release, and the
  /// peers may then access this rank's heap.
  template <bool Publishes = true>
  TILEWEFT_DEVICE void announce() const {
    if (has_failed(world())) return;
    for (int peer = ptx::lane_index(); peer < world().size; peer += warp_size) {
      std::uint64_t& word = world().segments[peer].arrivals[world().arrival_slot(number_, world().rank)];
      Publishes ? ptx::store_release(word, arrival()) : ptx::store_relaxed(word, arrival());
    }
  }

  /// Warp-wide: waits until every rank has begun this same call; their heaps may then be written. Returns false
  /// if the world has failed.
  [[nodiscard]] TILEWEFT_DEVICE bool meet() const {
    for (int peer = ptx::lane_index(); peer < world().size; peer += warp_size) {
      std::uint64_t seen = 0;
      const auto has_come = [&] { return is_arrival_for(seen = ptx::load_acquire(arrival_of(peer)), number_); };
      if (until(peer, has_come) && seen != arrival()) disagree_with(peer);
    }
    ptx::sync_warp();
    return ptx::all_lanes(!has_failed(world()));
  }

  /// Tells `peer` that `step` of a channel and its earlier steps are done, and publishes the writes that this thread
  /// has made or synchronised with.
  TILEWEFT_DEVICE void report(int peer, int channel, int step) const {
    ptx::store_release(world().segments[peer].progress[progress_slot(world().rank, channel)], epoch_ + step + 1);
  }

  /// Waits for `peer`'s report of `step` on a channel. Returns false if the world fails first.
  [[nodiscard]] TILEWEFT_DEVICE bool await(int peer, int channel, int step) const {
    const std::uint64_t& word = world().own.progress[progress_slot(peer, channel)];
    return until(peer, [&] { return reached(ptx::load_acquire(word), epoch_ + step + 1); });
  }

  /// Warp-wide: a barrier of all ranks, on a channel that the call uses for nothing else.
  TILEWEFT_DEVICE void barrier(int channel) const {
    if (ptx::all_lanes(!has_failed(world()))) {
      for (int peer = ptx::lane_index(); peer < world().size; peer += warp_size) report(peer, channel, 0);
      for (int peer = ptx::lane_index(); peer < world().size && await(peer, channel, 0);) peer += warp_size;
    }
    ptx::sync_warp();
  }

  /// Waits until `has_come()`, for anything else that `peer` sends. Returns false if the world fails first.
  template <class HasCome>
  [[nodiscard]] TILEWEFT_DEVICE bool until(int peer, const HasCome& has_come) const {
    return waiter().until(peer, has_come, [&] { return absent_rank_or(peer); });
  }

  TILEWEFT_DEVICE void disagree_with(int peer) const { waiter().fail(Failure::Cause::mismatch, peer); }

  /// For one thread of each block, once the whole block is done. The last block opens the next call.
  TILEWEFT_DEVICE static void finish(const Call& call) {
    if (is_last_block(call, ptx::block_count())) open_next(call);
  }

  /// The two halves of `finish`, for a call that does more between them.
  TILEWEFT_DEVICE static bool is_last_block(const Call& call, int blocks) {
    return ptx::increment_global(call.world.own.control->finished_blocks) + 1 == blocks;
  }
  TILEWEFT_DEVICE static void open_next(const Call& call) {
    Control& control = *call.world.own.control;
    control.finished_blocks = 0;
    control.calls += 1;
    control.epoch += call.steps;
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE const WorldHandle& world() const { return call_.world; }

  [[nodiscard]] TILEWEFT_DEVICE Waiter waiter() const { return {world(), call_.operation, number_}; }
  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t arrival() const { return arrival_word(number_, call_.signature); }

  [[nodiscard]] TILEWEFT_DEVICE const std::uint64_t& arrival_of(int peer) const {
    return world().own.arrivals[world().arrival_slot(number_, peer)];
  }

  /// The rank to blame for a timeout. `peer` may be silent only because it is waiting for a rank that never announced.
  [[nodiscard]] TILEWEFT_DEVICE int absent_rank_or(int peer) const {
    TILEWEFT_NO_UNROLL
    for (int rank = 0; rank < world().size; ++rank) {
      if (!is_arrival_for(ptx::load_relaxed(arrival_of(rank)), number_)) return rank;
    }
    return peer;
  }

  const Call& call_;
  std::uint64_t number_;
  std::uint64_t epoch_;
};

}  // namespace tileweft::detail::comm
