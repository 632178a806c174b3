#pragma once

#include <string_view>

#include "w4a16/layout.hpp"
#include "w4a16/weight.hpp"

namespace tileweft::detail {

/// Copies a weight out of its public layout. Errors and warnings start with `operation`.
WeightData read_weight(std::string_view operation, const WeightLayout& layout, GptqZeros gptq_zeros);

}  // namespace tileweft::detail
