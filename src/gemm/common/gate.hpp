#pragma once

#include "runtime/activation.hpp"
#include "runtime/matrix.hpp"

namespace tileweft::detail {

/// result = function(gate) * up. The two factors are f32, and have the result's shape.
struct GateParams {
  static constexpr int piece_columns = 4;  ///< What a thread takes at once.

  Matrix gate;
  Matrix up;
  Activate function;
  Matrix result;
};

}  // namespace tileweft::detail
