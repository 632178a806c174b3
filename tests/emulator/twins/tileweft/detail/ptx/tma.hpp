#pragma once

#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::ptx {

void tma_load_multicast(void* to, const TensorMap& map, Coordinates at, Mbarrier& barrier, std::uint16_t blocks,
                        bool once = false, Site site = Site::current());
void tma_load_5d(void* to, const TensorMap& map, const Coordinates5& at, Mbarrier& barrier,
                 Site site = Site::current());
void tma_prefetch_5d(const TensorMap& map, const Coordinates5& at, Site site = Site::current());
void bulk_prefetch(const std::byte* global, int bytes, Site site = Site::current());
void tma_store(const TensorMap& map, Coordinates at, const void* from, Site site = Site::current());

inline void tma_load(void* to, const TensorMap& map, Coordinates at, Mbarrier& barrier, Site site = Site::current()) {
  tma_load_multicast(to, map, at, barrier, 1U << block_in_cluster(), false, site);
}

inline void tma_load_once(void* to, const TensorMap& map, Coordinates at, Mbarrier& barrier,
                          Site site = Site::current()) {
  tma_load(to, map, at, barrier, site);
}

inline void prefetch_map(const TensorMap& /*map*/) {}

void tma_commit(Site site = Site::current());
void tma_wait_until_read(int pending, const Site& site);

template <int Pending>
void tma_wait_until_read(Site site = Site::current()) {
  tma_wait_until_read(Pending, site);
}

void tma_wait_until_stored(Site site = Site::current());
void fence_shared_for_tma(Site site = Site::current());
void fence_global_for_tma(Site site = Site::current());

void tma_load_im2col(void* to, const TensorMap& map, ImageCoordinates at, Mbarrier& barrier, std::uint16_t blocks,
                     Site site = Site::current());

void bulk_copy(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool once, Site site = Site::current());

}  // namespace tileweft::detail::ptx
