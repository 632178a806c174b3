#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void bulk_copy(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool once, Site site = Site::current());
void bulk_prefetch(const std::byte* global, int bytes, Site site = Site::current());

}  // namespace tileweft::detail::ptx
