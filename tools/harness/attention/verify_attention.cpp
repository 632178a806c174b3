#include "tools/harness/attention/verify_attention.hpp"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <vector>

#include "attention/common/reference.hpp"
#include "cpu/parallel_for.hpp"
#include "cpu/tiles.hpp"
#include "runtime/numbers.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::harness {
namespace {

using detail::attention::AttentionReference;

/// No tile has fewer rows. Runs are counted from a sequence's end, as tiles are.
constexpr int widest_spacing = 128;

/// Checks one head of one sequence.
class HeadChecker {
 public:
  HeadChecker(const detail::attention::AttentionProblem& problem, int sequence, int head, std::optional<double> eps)
      : sequence_(sequence),
        head_(head),
        eps_(eps),
        span_(problem.queries.span(sequence)),
        place_(problem.queries.place(sequence, span_, head)),
        o_(place_.in(problem.o, span_.length)),
        lse_(problem.lse),
        reference_(problem, sequence, head) {}

  /// A row at random in each run of `spacing`, and the first that may have been left unwritten.
  Verdict check(int spacing, std::uint64_t seed) {
    verdict_.outputs = o_.rows * (o_.columns + 1);
    for (int end = span_.length; end > 0; end -= spacing) {
      check_row(end - 1 - static_cast<int>(random_bits(seed, end) % std::min(spacing, end)));
    }
    std::vector<float> values;
    for (int row = 0; spacing > 1 && row < span_.length; ++row) {
      detail::cpu::load_tile(o_, {0, row, 0, 1, static_cast<int>(o_.columns)}, values);
      if (!std::isnan(lse(row)) && std::ranges::none_of(values, [](float value) { return std::isnan(value); }))
        continue;
      check_row(row);
      break;
    }
    return verdict_;
  }

 private:
  [[nodiscard]] float lse(int row) const {
    return detail::load_element(lse_.at(place_.layer, head_, span_.start + row), DType::f32);
  }

  void check_row(int row) {
    const AttentionReference::Row expected = reference_.row(row);
    double squares = 0;
    for (const AttentionReference::Value& each : expected.o) squares += each.value * each.value;
    for (int column = 0; column < o_.columns; ++column) {
      const double typical = std::sqrt(squares / static_cast<double>(o_.columns));
      compare(detail::load_element(o_.at(0, row, column), o_.dtype), expected.o[column], typical, row, column);
    }
    compare(lse(row), expected.lse, 1, row, -1);
  }

  /// Column -1 is the log-sum-exp.
  void compare(float got, AttentionReference::Value expected, double typical, int row, int column) {
    if (eps_) expected.tolerance = *eps_ * std::max(std::abs(expected.value), typical);
    ++verdict_.checked;
    if (is_allowed(got, expected.value, expected.tolerance, column < 0 ? DType::f32 : o_.dtype) || verdict_.wrong++ > 0)
      return;
    verdict_.first_wrong = fmt::format(
        "in sequence {}, head {}, row {}, {} is {}, but should be {:.9g} within {:.2g} before rounding", sequence_,
        head_, row, column < 0 ? "lse" : fmt::format("o[{}]", column), got, expected.value, expected.tolerance);
  }

  int sequence_;
  int head_;
  std::optional<double> eps_;
  detail::attention::Span span_;
  detail::attention::Place place_;
  detail::Matrix o_;
  detail::Matrix lse_;
  AttentionReference reference_;
  Verdict verdict_;
};

}  // namespace

Verdict verify(const AttentionData& data, const VerifyOptions& options) {
  const detail::attention::AttentionProblem problem = data.problem();
  const double products = data.flops() / 2;
  Verdict total;
  while (total.spacing < widest_spacing && products / total.spacing > options.full_check_products) total.spacing *= 2;
  const int heads = problem.queries.heads;
  std::mutex mutex;
  std::int64_t first_wrong = 0;
  detail::cpu::parallel_for(std::int64_t{problem.sequences} * heads, host_threads(), [&](std::int64_t index) {
    HeadChecker checker(problem, static_cast<int>(index / heads), static_cast<int>(index % heads), options.eps);
    const Verdict own = checker.check(total.spacing, random_bits(data.spec.seed, index));
    const std::scoped_lock lock(mutex);
    if (!own.passed() && (total.passed() || index < first_wrong)) {
      first_wrong = index;
      total.first_wrong = own.first_wrong;
    }
    total.add(own);
  });
  return total;
}

}  // namespace tileweft::harness
