#pragma once

#include <functional>
#include <string_view>

#include "quant/formats/layout.hpp"
#include "quant/formats/weight.hpp"

namespace tileweft::detail::quant {

/// Copies a weight out of its public layout. Errors and warnings start with `operation`. `choose` says how to
/// read integer zeros. It may scan them, so it is called only once the weight is known to fit in memory.
WeightData read_weight(std::string_view operation, const WeightLayout& layout,
                       const std::function<GptqZeros()>& choose);

}  // namespace tileweft::detail::quant
