#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void tma_load_im2col(void* to, const TensorMap& map, ImageCoordinates at, Mbarrier& barrier, std::uint16_t blocks,
                     Site site = Site::current());

}  // namespace tileweft::detail::ptx
