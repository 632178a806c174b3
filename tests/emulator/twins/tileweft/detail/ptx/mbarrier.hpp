#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void init(Mbarrier& barrier, int arrivals, Site site = Site::current());
void fence_barrier_init(Site site = Site::current());
void arrive_in_block(Mbarrier& barrier, int block, Site site = Site::current());
void store_in_block(Vector& to, Vector value, Mbarrier& barrier, int block, Site site = Site::current());
void arrive_expecting(Mbarrier& barrier, int bytes, Site site = Site::current());
inline void arrive(Mbarrier& barrier, Site site = Site::current()) { arrive_expecting(barrier, 0, site); }
void wait(Mbarrier& barrier, int parity, Site site = Site::current());

}  // namespace tileweft::detail::ptx
