#pragma once

#include <string>

#include "runtime/activation.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail::dense {

/// An *item* is one slice of K for one element of the result.
struct DotParams {
  static constexpr int loads = 4;  ///< The vectors of each operand that a thread has in flight.

  static std::string kernel(DType type) { return type == DType::f16 ? "dot_f16" : "dot_bf16"; }

  Matrix a;
  Matrix b;
  int items;
  Divisor slices;
  Divisor rows;
  Divisor columns;
  float* partials;  ///< One for each item.
  int* counters;    ///< One for each element.
  float alpha;
  Activate function;
  Output output;
};

}  // namespace tileweft::detail::dense
