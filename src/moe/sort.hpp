#pragma once

#include "gemm/grouped/scratch.hpp"
#include "moe/slots.hpp"

namespace tileweft::detail::moe {

using grouped::Scratch;

/// On either back end. The list has row tiles of `tile_rows`, in bands of `band_tiles`.
Sorting sort_slots(Scratch& scratch, const Slots& slots, int tile_rows,
                   int band_tiles = grouped::GroupList().band_tiles);

}  // namespace tileweft::detail::moe
