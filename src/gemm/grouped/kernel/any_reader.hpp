#pragma once

#include "gemm/w4a16/kernel/weight_reader.hpp"

namespace tileweft::detail::grouped {

/// Warp-wide: calls `action(reader)` with a reader of this warp tile, whether its codes are integers or E2M1.
template <Half Type>
TILEWEFT_DEVICE void with_reader(const quant::WeightTile& weight_tile, int warp_tile, const auto& action) {
  using namespace w4a16;
  if (weight_tile.is_e2m1) return action(WeightReader<Type, 4, false, E2m1Dequantizer<Type>>(weight_tile, warp_tile));
  with_layout(weight_tile,
              [&]<int Runs, bool Zeros>() { action(WeightReader<Type, Runs, Zeros>(weight_tile, warp_tile)); });
}

}  // namespace tileweft::detail::grouped
