#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

inline int thread_index() { return emulator::running()->index; }
inline int block_index() { return emulator::running()->block.index; }
inline int block_count() { return emulator::running()->block.grid.shape.blocks; }
inline int lane_index() { return thread_index() % warp_size; }
inline int cluster_index() { return block_index() / emulator::running()->block.grid.shape.cluster_blocks; }
inline int block_in_cluster() { return emulator::running()->block.in_cluster(); }

inline int broadcast(int value, int lane, Site site = Site::current()) {
  std::array operand{value, lane % warp_size, 0};
  emulator::warp_wide(site, operand, [](const auto& lanes) {
    for (auto* each : lanes) (*each)[2] = (*lanes[(*each)[1]])[0];
  });
  return operand[2];
}

template <class Word>
Word exchange(Word value, int mask, Site site = Site::current()) {
  return std::bit_cast<Word>(broadcast(std::bit_cast<int>(value), lane_index() ^ mask, site));
}

inline int sum_lanes(int value, Site site = Site::current()) {
  emulator::warp_wide(site, value, [](const auto& lanes) {
    int total = 0;
    for (const int* each : lanes) total += *each;
    for (int* each : lanes) *each = total;
  });
  return value;
}

inline int count_lanes(bool value, Site site = Site::current()) { return sum_lanes(value ? 1 : 0, site); }

inline bool all_lanes(bool value, Site site = Site::current()) { return count_lanes(value, site) == warp_size; }

inline void sync_warp(Site site = Site::current()) { emulator::meet_warp(site, nullptr, {}); }

inline bool elect_one(Site site = Site::current()) {
  sync_warp(site);
  return lane_index() == 0;
}

inline void sync_named(int barrier, int threads, Site site = Site::current()) {
  sync_warp(site);
  emulator::at(site).block.barriers.at(barrier).join(threads, "a barrier in its block");
}

inline void arrive_named(int barrier, int threads, Site site = Site::current()) {
  sync_warp(site);
  emulator::Meeting& meeting = emulator::at(site).block.barriers.at(barrier);
  if (++meeting.arrived < threads) return;
  meeting.arrived = 0;
  meeting.waiters.wake();
}

inline void sync_block(Site site = Site::current()) {
  sync_named(0, emulator::at(site).block.grid.kernel.threads, site);
}

inline void arrive_in_cluster(Site site = Site::current()) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Cluster& cluster = thread.block.cluster;
  emulator::require(!thread.awaited_phase, "it arrives at its cluster's barrier twice without a wait");
  thread.awaited_phase = cluster.phase;
  if (++cluster.meeting.arrived < cluster.grid.kernel.threads * cluster.grid.shape.cluster_blocks) return;
  cluster.meeting.arrived = 0;
  ++cluster.phase;
  cluster.meeting.waiters.wake();
  emulator::yield();
}

inline void wait_for_cluster(Site site = Site::current()) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Cluster& cluster = thread.block.cluster;
  const std::optional<int> phase = std::exchange(thread.awaited_phase, std::nullopt);
  emulator::require(phase.has_value(), "it waits for its cluster without having arrived");
  while (phase == cluster.phase) cluster.meeting.waiters.wait("the rest of its cluster");
}

inline void sync_cluster(Site site = Site::current()) {
  arrive_in_cluster(site);
  wait_for_cluster(site);
}

template <int Count>
void shrink_registers(Site site = Site::current()) {
  emulator::meet_warp(site, nullptr, [](emulator::Warp& warp) {
    emulator::Block& block = emulator::running()->block;
    block.spare_registers += std::exchange(warp.registers, Count) - Count;
    block.register_waiters.wake();
  });
}

template <int Count>
void grow_registers(Site site = Site::current()) {
  emulator::meet_warp(site, nullptr, [](emulator::Warp& warp) {
    emulator::Block& block = emulator::running()->block;
    while (block.spare_registers < Count - warp.registers) block.register_waiters.wait("spare registers");
    block.spare_registers -= Count - std::exchange(warp.registers, Count);
  });
}

inline int block_threads() { return emulator::running()->block.grid.kernel.threads; }
inline int flat_thread_index() { return thread_index(); }
inline std::int64_t grid_blocks() { return block_count(); }
inline std::int64_t flat_block_index() { return block_index(); }

inline bool all_in_block(bool value, Site site = Site::current()) {
  static std::map<const emulator::Block*, int> objections;
  const emulator::Block* block = &emulator::running()->block;
  if (!value) ++objections[block];
  sync_block(site);
  const bool all = !objections.contains(block);
  sync_block(site);
  if (!value && --objections[block] == 0) objections.erase(block);
  return all;
}

}  // namespace tileweft::detail::ptx
