#pragma once

#include "norm/setting.hpp"

namespace tileweft::detail {

/// A checked call of `rms_norm`. Its matrices have one shape and type. Without a residual, that and the sum have no
/// data.
struct NormProblem {
  Matrix x;
  NormSetting norm;
  Matrix y;
  Matrix residual = {};
  Matrix sum = {};
};

/// A *team* of whole warps takes a row.
struct NormParams : NormProblem {
  static constexpr int depth = 2;  ///< The octets that a thread has in flight.

  int team_bits;
  bool is_aligned;  ///< Whether every matrix's rows are whole vectors of eight elements.
};

}  // namespace tileweft::detail
