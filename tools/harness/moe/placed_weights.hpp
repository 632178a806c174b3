#pragma once

#include "tileweft/grouped_gemm.hpp"
#include "tools/harness/array_helpers.hpp"
#include "tools/harness/gemm/w4a16_data.hpp"

namespace tileweft::harness {

/// Random weights for a grouped GEMM, [groups, outputs, inputs], on their device.
struct PlacedGroupWeights {
  /// With `quantized`, they have 4 bits. Otherwise they lie as `storage` says. Normal values are scaled so that a
  /// product's are normal too.
  PlacedGroupWeights(const GemmSpec& spec, const std::optional<WeightSpec>& quantized, Device device,
                     Storage storage = {});

  Array host;  ///< The values that a GEMM multiplies by.
  Array placed;
  GroupWeights weights;
};

}  // namespace tileweft::harness
