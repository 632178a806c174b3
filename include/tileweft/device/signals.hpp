#pragma once

#include <cstdint>

#include "tileweft/detail/ptx/thread.hpp"
#include "tileweft/detail/waiter.hpp"
#include "tileweft/device/transfer.hpp"

// A signal is a release and a wait is an acquire: the waiting thread sees the writes that the signalling thread had
// made or synchronised with. A wait that reaches the world's deadline fails the world. A wait returns false if the
// world failed before the signal came: the data is then invalid, and `World::check` says why. Signals, waits and
// barriers also work over links that have no atomics.

namespace tileweft::device {

/// Whether the world has failed. This also reads host memory, which takes a few microseconds.
TILEWEFT_DEVICE bool has_failed(const DeviceHandle& world) {
  const detail::WorldHandle& internals = detail::internals(world);
  return detail::has_failed(internals) || detail::ptx::load_relaxed(internals.own.host->failure) != 0;
}

/// Polls until `has_come()` returns true. That function must read with acquire order, as an atomic does by default.
/// After a timeout, the error names `rank` as the late rank.
template <class HasCome>
TILEWEFT_DEVICE bool wait_until(const DeviceHandle& world, int rank, const HasCome& has_come) {
  return detail::Waiter{detail::internals(world)}.until(rank, has_come, [&] { return rank; });
}

/// Sends `rank` one more signal on a channel. One thread at a time may send on a channel to a rank.
TILEWEFT_DEVICE void signal(const DeviceHandle& world, Signal* channel, int rank) {
  if (detail::has_failed(detail::internals(world))) return;  // The data may never have come.
  detail::ptx::store_release(on_rank(world, channel + world.rank, rank)->arrived, ++channel[rank].sent);
}

/// Waits for the next signal from `rank`, and consumes it. One thread at a time may wait on a channel for a rank.
TILEWEFT_DEVICE bool wait(const DeviceHandle& world, Signal* channel, int rank) {
  return detail::Waiter{detail::internals(world)}.until_reached(rank, channel[rank].arrived, ++channel[rank].taken);
}

/// Signals by setting `word` to `value` on `rank`. Give each word one writer, and values that only rise.
TILEWEFT_DEVICE void signal(const DeviceHandle& world, std::uint64_t* word, std::uint64_t value, int rank) {
  if (!detail::has_failed(detail::internals(world))) detail::ptx::store_release(*on_rank(world, word, rank), value);
}

/// Waits until this rank's `word` has reached `value`, or wrapped past it. After a timeout, the error names `writer` as
/// the late rank.
TILEWEFT_DEVICE bool wait(const DeviceHandle& world, const std::uint64_t* word, std::uint64_t value, int writer) {
  return detail::Waiter{detail::internals(world)}.until_reached(writer, *word, value);
}

}  // namespace tileweft::device

namespace tileweft::detail {

/// Block-wide: a barrier across ranks on the counters of `block`. The word that a rank writes to itself counts the
/// barriers that it has reached. `is_to_signal()` says whether this block signals for its rank. It is block-wide too,
/// and is called after the count has been read.
template <class IsToSignal>
TILEWEFT_DEVICE bool meet_blocks(const WorldHandle& world, int block, const IsToSignal& is_to_signal) {
  const int own_slot = barrier_slot(world.rank, block);
  const std::uint64_t count = ptx::load_relaxed(world.own.barriers[own_slot]) + 1;
  bool passed = ptx::all_in_block(!has_failed(world));
  if (passed && is_to_signal()) {
    for (int peer = ptx::flat_thread_index(); peer < world.size; peer += ptx::block_threads())
      ptx::store_release(world.segments[peer].barriers[own_slot], count);
  }
  for (int peer = ptx::flat_thread_index(); passed && peer < world.size; peer += ptx::block_threads())
    passed = Waiter{world}.until_reached(peer, world.own.barriers[barrier_slot(peer, block)], count);
  return ptx::all_in_block(passed);
}

}  // namespace tileweft::detail

// Every thread of a block must call a barrier, and all get the same result. Kernels that use barriers must run one at a
// time on a world, with the same grid on every rank, and with all blocks resident on the GPU at once.

namespace tileweft::device::block {

/// The most blocks in a grid that calls `block::barrier`. A larger grid fails the world.
inline constexpr int most_barrier_blocks = detail::max_workers;

/// A barrier with the block of the same index on every rank, after which those blocks see each other's writes. It does
/// not order the writes of any other block.
TILEWEFT_DEVICE bool barrier(const DeviceHandle& world) {
  const detail::WorldHandle& internals = detail::internals(world);
  if (detail::ptx::grid_blocks() <= most_barrier_blocks)
    return detail::meet_blocks(internals, static_cast<int>(detail::ptx::flat_block_index()), [] { return true; });
  if (detail::ptx::flat_thread_index() == 0)
    detail::Waiter{internals}.fail(detail::Failure::Cause::too_many_blocks, world.rank);
  return false;
}

}  // namespace tileweft::device::block

namespace tileweft::device::grid {

/// A barrier of every block of every rank.
TILEWEFT_DEVICE bool barrier(const DeviceHandle& world) {
  namespace ptx = detail::ptx;
  const detail::WorldHandle& internals = detail::internals(world);
  return detail::meet_blocks(internals, detail::max_workers, [&] {
    int& waiting = internals.own.control->waiting_blocks;
    const bool is_last = ptx::flat_thread_index() == 0 && ptx::increment_global(waiting) + 1 == ptx::grid_blocks();
    if (is_last) waiting = 0;
    return !ptx::all_in_block(!is_last);
  });
}

}  // namespace tileweft::device::grid
