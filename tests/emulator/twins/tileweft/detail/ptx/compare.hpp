#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

std::uint32_t largest_of_lanes(std::uint32_t value, Site site = Site::current());
std::uint32_t lanes_with(bool value, Site site = Site::current());

}  // namespace tileweft::detail::ptx
