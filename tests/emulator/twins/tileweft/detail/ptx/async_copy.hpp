#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void copy_async_part(Vector& shared, const std::byte* global, int bytes, Site site = Site::current());

inline void copy_async(Vector& shared, const std::byte* global, bool exists, Site site = Site::current()) {
  copy_async_part(shared, global, exists ? sizeof shared : 0, site);
}

inline void copy_async_if(Vector& shared, const std::byte* global, bool is_wanted, Site site = Site::current()) {
  if (is_wanted) copy_async(shared, global, true, site);
}

inline void copy_async_once(Vector& shared, const std::byte* global, bool exists, Site site = Site::current()) {
  copy_async(shared, global, exists, site);
}

void commit_copies(Site site = Site::current());
void wait_for_groups(std::size_t pending, const Site& site);

template <int Pending>
void wait_for_groups(Site site = Site::current()) {
  wait_for_groups(Pending, site);
}

void arrive_after_copies(Mbarrier& barrier, Site site = Site::current());

inline void wait_for_copies(Site site = Site::current()) {
  commit_copies(site);
  wait_for_groups<0>(site);
}

}  // namespace tileweft::detail::ptx
