#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

Vector load_constant(const Vector& global, Site site = Site::current());
void copy_constant(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool once,
                   Site site = Site::current());

}  // namespace tileweft::detail::ptx
