#include "attention/common/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/tiles.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::attention {

AttentionReference::AttentionReference(const AttentionProblem& problem, int sequence, int head)
    : problem_(problem),
      query_count_(problem.queries.span(sequence).length),
      key_count_(problem.keys.span(sequence).length),
      q_(problem.queries.place(sequence, problem.queries.span(sequence), head).in(problem.q, query_count_)),
      sink_(problem.sinks.data == nullptr ? -std::numeric_limits<double>::infinity()
                                          : load_element(problem.sinks.at(0, 0, head), problem.sinks.dtype)) {
  const Place place = problem.keys.place(sequence, problem.keys.span(sequence), problem.key_head(head));
  cpu::load_tile(place.in(problem.k, key_count_), {0, 0, 0, key_count_, static_cast<int>(q_.columns)}, k_);
  cpu::load_tile(place.in(problem.v, key_count_), {0, 0, 0, key_count_, static_cast<int>(problem.v.first.columns)}, v_);
}

int AttentionReference::position(int query) const {
  return problem_.options.anchor == Anchor::top_left ? query : query + (key_count_ - query_count_);
}

std::vector<int> AttentionReference::visible_keys(int query) const {
  const AttentionOptions& options = problem_.options;
  std::vector<int> keys;
  for (int key = 0; key < key_count_; ++key) {
    const std::int64_t ahead = std::int64_t{key} - position(query);
    if (options.causal && ahead > 0) continue;
    if (options.window.left >= 0 && -ahead > options.window.left) continue;
    if (options.window.right >= 0 && ahead > options.window.right) continue;
    keys.push_back(key);
  }
  return keys;
}

std::vector<AttentionReference::Value> AttentionReference::logits(int query, const std::vector<int>& keys) const {
  const AttentionOptions& options = problem_.options;
  std::vector<float> q;
  cpu::load_tile(q_, {0, query, 0, 1, static_cast<int>(q_.columns)}, q);
  std::vector<Value> logits;
  for (const int key : keys) {
    double product = 0;
    double magnitude = 0;
    for (std::size_t i = 0; i < q.size(); ++i) {
      const double term = double{q[i]} * k_[key * q.size() + i];
      product += term;
      magnitude += std::abs(term);
    }
    Value logit{product * problem_.scale, 0x1p-20 * (1 + magnitude * std::abs(problem_.scale))};
    if (options.softcap > 0) {
      logit.value = options.softcap * std::tanh(logit.value / options.softcap);
      logit.tolerance += 0x1p-11 * std::abs(logit.value);
    }
    logits.push_back(logit);
  }
  return logits;
}

// Kernels round each probability to the inputs' type. The tolerance takes those errors to be independent, so they grow
// as the square root of the number of keys, and adds one error that all the probabilities may share.
AttentionReference::Row AttentionReference::row(int query) const {
  const std::vector<int> keys = visible_keys(query);
  const std::vector<Value> scores = logits(query, keys);
  const auto size = static_cast<std::size_t>(problem_.v.first.columns);
  Row row{.o = std::vector<Value>(size), .lse = {sink_, 0}};
  if (scores.empty()) return row;

  double greatest = sink_;
  for (const Value& score : scores) greatest = std::max(greatest, score.value);
  double sum = std::exp(sink_ - greatest);
  for (const Value& score : scores) sum += std::exp(score.value - greatest);
  const double summing = 0x1p-20 + 0x1p-26 * static_cast<double>(scores.size());
  row.lse = {greatest + std::log(sum), 0x1p-13 + summing + 0x1p-21 * std::abs(greatest)};

  const bool is_f16 = q_.dtype == DType::f16;
  const double rounding = (is_f16 ? 0x1p-11 : 0x1p-8) + summing;
  std::vector<double> squares(size);
  std::vector<double> lost(size);
  for (std::size_t j = 0; j < scores.size(); ++j) {
    const double probability = std::exp(scores[j].value - greatest) / sum;
    const double error = probability * (rounding + scores[j].tolerance);
    const double underflow = std::min(probability, (is_f16 ? 0x1p-25 : 0x1p-125) / sum);
    const float* values = v_.data() + keys[j] * size;
    row.lse.tolerance += probability * scores[j].tolerance;
    for (std::size_t i = 0; i < size; ++i) {
      row.o[i].value += probability * values[i];
      squares[i] += error * values[i] * error * values[i];
      lost[i] += underflow * std::abs(values[i]);
    }
  }
  for (std::size_t i = 0; i < size; ++i) {
    row.o[i].tolerance =
        3.5 * std::sqrt(squares[i]) + (rounding + row.lse.tolerance) * std::abs(row.o[i].value) + lost[i];
  }
  return row;
}

}  // namespace tileweft::detail::attention
