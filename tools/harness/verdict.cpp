#include "tools/harness/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/numbers.hpp"

namespace tileweft::harness {

void Verdict::add(const Verdict& other) {
  if (passed()) first_wrong = other.first_wrong;
  outputs += other.outputs;
  checked += other.checked;
  wrong += other.wrong;
  spacing = std::max(spacing, other.spacing);
}

std::string Verdict::text() const {
  if (!passed()) return fmt::format("{} outputs are wrong, with {} checked; {}", wrong, checked, first_wrong);
  if (spacing == 1) return fmt::format("all {} outputs match the reference", outputs);
  return fmt::format("{} of {} outputs, some in every tile, match the fp64 reference; none is left unwritten", checked,
                     outputs);
}

// Rounding keeps order, so the output must lie between the rounded ends of the allowed range.
bool is_allowed(float got, double expected, double tolerance, DType dtype) {
  if (!std::isfinite(expected)) return std::isnan(expected) ? std::isnan(got) : got == expected;
  return detail::rounded(static_cast<float>(expected - tolerance), dtype) <= got &&
         got <= detail::rounded(static_cast<float>(expected + tolerance), dtype);
}

}  // namespace tileweft::harness
