#include "sampling/cpu.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>
#include <vector>

#include "runtime/numbers.hpp"

namespace tileweft::detail::sampling {
namespace {

/// Logits, each with its token.
using Candidates = std::vector<std::pair<float, int>>;

void keep_top_k(Candidates& kept, int top_k) {
  if (top_k == 0 || std::ssize(kept) <= top_k) return;
  std::ranges::nth_element(kept, kept.begin() + top_k - 1, std::greater());
  const float least = kept[top_k - 1].first;
  std::erase_if(kept, [&](const auto& each) { return each.first < least; });
}

void keep_top_p(Candidates& kept, const Rule& rule) {
  std::ranges::sort(kept, std::greater());
  std::vector<double> masses;
  double mass = 0;
  for (const auto& [logit, token] : kept) masses.push_back(mass += std::exp2(rule.log_odds(logit, kept[0].first)));
  kept.resize(std::ranges::lower_bound(masses, rule.top_p * mass) - masses.begin() + 1);
}

}  // namespace

int sample_on_cpu(const SampleParams& params, int row) {
  const Rule rule = params.rule(row);
  Candidates kept;
  for (int token = 0; token < params.logits.columns; ++token) {
    const float logit = cleaned(load_element(params.logits.at(0, row, token), params.logits.dtype));
    if (logit != impossible) kept.emplace_back(logit, token);
  }
  if (kept.empty()) return 0;
  keep_top_k(kept, rule.top_k);
  if (rule.top_p < 1) keep_top_p(kept, rule);

  const float max = std::ranges::max(kept).first;
  std::pair best(impossible, 0);  // With the token negated, so that the first wins a tie.
  for (const auto& [logit, token] : kept) best = std::max(best, {rule.score(logit, max, token), -token});
  return -best.second;
}

}  // namespace tileweft::detail::sampling
