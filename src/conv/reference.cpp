#include "conv/reference.hpp"

#include "runtime/numbers.hpp"

namespace tileweft::detail::conv {
namespace {

template <class Term>
void write_terms(const WgradProblem& problem, Range pixels, float* terms, const Term& term) {
  const int rows = problem.h.positions();
  const int columns = problem.w.positions();
  for (auto pixel = static_cast<int>(pixels.begin); pixel < pixels.end; ++pixel)
    *terms++ = term(pixel / columns / rows, pixel / columns % rows, pixel % columns);
}

}  // namespace

void dy_terms(const WgradProblem& problem, int filter, Range pixels, float* terms) {
  write_terms(problem, pixels, terms, [&](int image, int p, int q) {
    return load_element(problem.dy[image].at(p, q, filter), problem.dy.first.dtype);
  });
}

void x_terms(const WgradProblem& problem, int group, int weight, Range pixels, float* terms) {
  const int tap = weight / problem.group_channels();
  const int channel = group * problem.group_channels() + weight % problem.group_channels();
  const int r = tap / problem.w.taps;
  const int s = tap % problem.w.taps;
  write_terms(problem, pixels, terms, [&](int image, int p, int q) {
    const int h = problem.h.pixel(p, r);
    const int w = problem.w.pixel(q, s);
    return problem.h.contains(h) && problem.w.contains(w)
               ? load_element(problem.x[image].at(h, w, channel), problem.x.first.dtype)
               : 0;
  });
}

std::byte* weight_at(const Stack& weights, int filter, int weight) {
  const std::int64_t tap = weight / weights.first.columns;
  return weights[filter].at(tap / weights.first.rows, tap % weights.first.rows, weight % weights.first.columns);
}

}  // namespace tileweft::detail::conv
