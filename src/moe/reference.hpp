#pragma once

#include <vector>

#include "runtime/matrix.hpp"
#include "tileweft/moe.hpp"

// The definition of `experts`, in fp64, one token at a time.

namespace tileweft::detail::moe {

/// All matrices are on the host, and one that is not given has no data. The tensors of `options` are not read.
struct ReferenceLayer {
  Matrix x;
  Matrix ids;
  Matrix weights;
  Matrix gate_up;
  Matrix down;
  Matrix gate_up_bias;
  Matrix down_bias;
  Matrix c;
  ExpertsOptions options;
};

struct Expected {
  double value;
  double typical;  ///< The size that its terms would sum to with random signs.
};

std::vector<Expected> reference_token(const ReferenceLayer& layer, std::int64_t token);

}  // namespace tileweft::detail::moe
