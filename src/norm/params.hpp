#pragma once

#include <string>

#include "norm/setting.hpp"
#include "runtime/text.hpp"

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

  /// A plain call has one batch, whole octets of 16-bit elements, and a weight of the same kind.
  static std::string kernel(DType type, bool is_plain) {
    return (is_plain ? "rms_norm_" : "rms_norm_any_") + std::string(name_of(type));
  }

  int team_bits;
  bool is_aligned;  ///< Whether every matrix's rows are whole vectors of eight elements.
};

}  // namespace tileweft::detail
