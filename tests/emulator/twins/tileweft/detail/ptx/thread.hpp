#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

int thread_index();
int block_index();
int block_count();
int cluster_index();
int block_in_cluster();
int block_threads();
inline int lane_index() { return thread_index() % warp_size; }
inline int flat_thread_index() { return thread_index(); }
inline std::int64_t grid_blocks() { return block_count(); }
inline std::int64_t flat_block_index() { return block_index(); }

// Shuffles, votes and `elect_one` order no memory.

int broadcast(int value, int lane, Site site = Site::current());

template <class Word>
Word exchange(Word value, int mask, Site site = Site::current()) {
  return std::bit_cast<Word>(broadcast(std::bit_cast<int>(value), lane_index() ^ mask, site));
}

int sum_lanes(int value, Site site = Site::current());
inline int count_lanes(bool value, Site site = Site::current()) { return sum_lanes(value ? 1 : 0, site); }
inline bool all_lanes(bool value, Site site = Site::current()) { return count_lanes(value, site) == warp_size; }
bool elect_one(Site site = Site::current());

void sync_warp(Site site = Site::current());
void sync_named(int barrier, int threads, Site site = Site::current());
void arrive_named(int barrier, int threads, Site site = Site::current());
void sync_block(Site site = Site::current());
bool all_in_block(bool value, Site site = Site::current());

void sync_cluster(Site site = Site::current());
void arrive_in_cluster(Site site = Site::current());
void wait_for_cluster(Site site = Site::current());

void shrink_registers(int count, const Site& site);
void grow_registers(int count, const Site& site);

template <int Count>
void shrink_registers(Site site = Site::current()) {
  shrink_registers(Count, site);
}

template <int Count>
void grow_registers(Site site = Site::current()) {
  grow_registers(Count, site);
}

}  // namespace tileweft::detail::ptx
