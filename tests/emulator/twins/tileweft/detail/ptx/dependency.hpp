#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void wait_for_earlier_kernel(Site site = Site::current());
void let_next_kernel_start(Site site = Site::current());
void expect_only_constants(Site site = Site::current());
void prefetch_line(const std::byte* global, Site site = Site::current());
void discard_line(std::byte* global, Site site = Site::current());

}  // namespace tileweft::detail::ptx
