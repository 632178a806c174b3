#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

std::uint64_t nanoseconds();
void pause(std::uint32_t nanoseconds, Site site = Site::current());
void rest(std::uint32_t nanoseconds);

}  // namespace tileweft::detail::ptx
