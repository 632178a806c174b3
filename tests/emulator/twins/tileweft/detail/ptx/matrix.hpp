#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

using Pairs = std::array<std::uint32_t, 4>;

void store_matrices(Vector& row, Pairs pairs, Site site = Site::current());
Pairs load_matrices(const Vector& row, Site site = Site::current());
Pairs load_transposed_matrices(const Vector& row, Site site = Site::current());

}  // namespace tileweft::detail::ptx
