#pragma once

#include <cmath>
#include <initializer_list>

namespace tileweft::detail {

/// For cost models: the time of activities that overlap. It is a soft maximum (the 6-norm), because activities that
/// nearly tie hold each other up.
inline double slowest_of(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time * time * time;
  return std::cbrt(std::sqrt(sum));
}

}  // namespace tileweft::detail
