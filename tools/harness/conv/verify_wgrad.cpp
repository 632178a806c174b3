#include <algorithm>
#include <cmath>
#include <mutex>

#include "conv/reference.hpp"
#include "cpu/parallel_for.hpp"
#include "gemm/dense/reference.hpp"
#include "runtime/numbers.hpp"
#include "tools/harness/conv/wgrad_data.hpp"

namespace tileweft::harness {
namespace {

using namespace detail;
using namespace detail::conv;
using namespace detail::dense;

/// One index at random from each run of `spacing`, which start anew every `period`.
std::vector<int> sample(int size, int period, int spacing, std::uint64_t seed) {
  std::vector<int> chosen;
  for (int run = 0; run < size;) {
    const int length = std::min(spacing, period - run % period);
    chosen.push_back(run + static_cast<int>(random_bits(seed, run) % length));
    run += length;
  }
  return chosen;
}

/// A weight is the one output of a GEMM of its terms.
Expected expected_weight(const WgradProblem& problem, int filter, int weight, std::span<const float> dy,
                         std::span<const float> x) {
  GemmProblem product{.a = {}, .b = {}, .alpha = problem.alpha, .output = {}};
  if (problem.c)
    product.output.add({.data = weight_at(*problem.c, filter, weight), .dtype = problem.c->first.dtype}, problem.beta);
  return reference_output(product, {{{0, problem.pixels()}}}, 0, 0, 0, dy, x);
}

}  // namespace

Verdict verify(const WgradData& host, const VerifyOptions& options) {
  Arguments arguments("wgrad", Device::cpu(), "x");
  const WgradProblem problem = check_wgrad(arguments, host.x.view(), host.dy.view(), host.dw.view(), host.options());
  Verdict verdict;
  verdict.outputs = problem.dw.layers * problem.filter_size();
  while (verdict.spacing < 64 &&
         host.spec.flops() / 2 / verdict.spacing / verdict.spacing > options.full_check_products)
    verdict.spacing *= 2;
  const std::vector<int> filters =
      sample(problem.group_filters(), problem.group_filters(), verdict.spacing, host.spec.seed);
  const std::vector<int> weights =
      sample(problem.filter_size(), problem.group_channels(), verdict.spacing, host.spec.seed + 1);
  verdict.checked = problem.groups * std::ssize(filters) * std::ssize(weights);

  std::mutex mutex;
  const Range pixels{0, problem.pixels()};
  const auto got = [&](int filter, int weight) {
    return load_element(weight_at(problem.dw, filter, weight), problem.dw.first.dtype);
  };
  const auto check = [&](int filter, int weight, std::span<const float> dy, std::span<const float> x) {
    const Expected expected = expected_weight(problem, filter, weight, dy, x);
    const double tolerance =
        options.eps ? *options.eps * std::max(std::abs(expected.value), expected.typical) : expected.tolerance;
    if (is_allowed(got(filter, weight), expected.value, tolerance, problem.dw.first.dtype)) return;
    const std::scoped_lock lock(mutex);
    ++verdict.wrong;
    verdict.first_wrong =
        fmt::format("weight {} of filter {} is {}, but should be {:.9g} within {:.2g} before rounding", weight, filter,
                    got(filter, weight), expected.value, tolerance);
  };
  for (int group = 0; group < problem.groups; ++group) {
    const int first = group * problem.group_filters();
    std::vector dy(filters.size(), std::vector<float>(pixels.size()));
    cpu::parallel_for(std::ssize(filters), host_threads(),
                      [&](std::int64_t i) { dy_terms(problem, first + filters[i], pixels, dy[i].data()); });
    cpu::parallel_for(std::ssize(weights), host_threads(), [&](std::int64_t j) {
      std::vector<float> x(pixels.size());
      x_terms(problem, group, weights[j], pixels, x.data());
      for (std::size_t i = 0; i < filters.size(); ++i) check(first + filters[i], weights[j], dy[i], x);
    });
  }

  // An output that was never written is still NaN. One is enough to fail on.
  for (std::int64_t i = 0; i < verdict.outputs && verdict.spacing > 1; ++i) {
    const auto filter = static_cast<int>(i / problem.filter_size());
    const auto weight = static_cast<int>(i % problem.filter_size());
    if (!std::isnan(got(filter, weight))) continue;
    std::vector<float> dy(pixels.size());
    std::vector<float> x(pixels.size());
    dy_terms(problem, filter, pixels, dy.data());
    x_terms(problem, filter / problem.group_filters(), weight, pixels, x.data());
    check(filter, weight, dy, x);
    break;
  }
  return verdict;
}

}  // namespace tileweft::harness
