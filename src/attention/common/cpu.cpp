#include "attention/common/cpu.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>
#include <vector>

#include "cpu/parallel_for.hpp"
#include "cpu/tiles.hpp"
#include "cpu/vectorized.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::attention {
namespace {

constexpr int tile_rows = 128;
constexpr float infinity = std::numeric_limits<float>::infinity();

/// The state of one row's online softmax.
struct Row {
  float running_max = -infinity;
  float sum = 0;

  /// Turns scores into unnormalised probabilities, and rescales `output` to the new running maximum.
  void exponentiate(std::span<float> scores, const ScoreChanges& changes, std::span<float> output) {
    const float before = running_max;
    for (const float score : scores) running_max = std::max(running_max, score);
    const float finite_max = running_max == -infinity ? 0 : running_max;
    const float factor = changes.factor * std::numbers::ln2_v<float>;
    const float rescale = std::exp((before - finite_max) * factor);
    sum = sum * rescale + cpu::exponentiate(scores.data(), static_cast<int>(scores.size()), finite_max, factor);
    for (float& value : output) value *= rescale;
  }

  /// Divides `output` by the sum, and returns the log-sum-exp.
  [[nodiscard]] float finish(const ScoreChanges& changes, double sink, std::span<float> output) const {
    const double own = double{running_max} * changes.factor * std::numbers::ln2 + std::log(double{sum});
    if (sum == 0) {
      std::ranges::fill(output, 0.0F);
      return static_cast<float>(sink);
    }
    const auto share = static_cast<float>(1 / (sum * (1 + std::exp(sink - own))));
    for (float& value : output) value *= share;
    return static_cast<float>(std::max(own, sink) + std::log1p(std::exp(-std::abs(own - sink))));
  }
};

/// Loads the rows `keys` of one head of a sequence from `stack`, which is `k` or `v`.
void load_keys(const AttentionProblem& problem, const Stack& stack, const Place& place, Range keys,
               std::vector<float>& tile) {
  const auto columns = static_cast<int>(stack.first.columns);
  const auto count = static_cast<int>(keys.size());
  if (!problem.cache)
    return cpu::load_tile(stack[place.layer], {place.head, place.row + keys.begin, 0, count, columns}, tile);
  const Cache& cache = *problem.cache;
  std::vector<float> part;
  tile.clear();
  for (auto key = static_cast<int>(keys.begin); key < keys.end;) {
    const int row = cache.row_of(key);
    const int rows = std::min(cache.page_size.value() - row, static_cast<int>(keys.end) - key);
    cpu::load_tile(stack[cache.page_of(place.layer, key)], {place.head, row, 0, rows, columns}, part);
    tile.insert(tile.end(), part.begin(), part.end());
    key += rows;
  }
}

void attend(const AttentionProblem& problem, int sequence, int head, int first_row) {
  const Span queries = problem.queries.span(sequence);
  const Span keys = problem.key_span(sequence);
  const Place query_place = problem.queries.place(sequence, queries, head);
  const Place key_place = problem.keys.place(sequence, keys, problem.key_head(head));
  const int rows = std::min(tile_rows, queries.length - first_row);
  const auto qk_size = static_cast<int>(problem.q.first.columns);
  const auto vo_size = static_cast<int>(problem.v.first.columns);

  std::vector<float> q;
  std::vector<float> k;
  std::vector<float> v;
  std::vector<float> scores;
  std::vector<float> output(static_cast<std::size_t>(rows) * vo_size);
  std::vector<Row> states(rows);
  const auto output_row = [&](std::size_t row) { return std::span(output).subspan(row * vo_size, vo_size); };
  cpu::load_tile(query_place.in(problem.q, queries.length), {0, first_row, 0, rows, qk_size}, q);

  const auto position = static_cast<int>(problem.mask.position(first_row, queries.length, keys));
  const ScorePlace corner{sequence, head, first_row, 0, position};
  const Range seen = problem.mask.visible(first_row, first_row + rows - 1, queries.length, keys);
  for (std::int64_t key = seen.begin; key < seen.end; key += cpu::tile_side) {
    const int count = static_cast<int>(std::min<std::int64_t>(cpu::tile_side, seen.end - key));
    load_keys(problem, problem.k, key_place, {key, key + count}, k);
    load_keys(problem, problem.v, key_place, {key, key + count}, v);
    scores.assign(static_cast<std::size_t>(rows) * count, 0);
    cpu::multiply_add(q.data(), k.data(), scores.data(), rows, count, qk_size);
    for (int row = 0; row < rows; ++row) {
      const Range visible = problem.mask(first_row + row, queries.length, keys);
      const auto begin = static_cast<int>(std::clamp<std::int64_t>(visible.begin - key, 0, count));
      const auto end = static_cast<int>(std::clamp<std::int64_t>(visible.end - key, 0, count));
      const auto line = std::span(scores).subspan(static_cast<std::size_t>(row) * count, count);
      std::ranges::fill(line.first(begin), 0.0F);
      std::ranges::fill(line.subspan(end), 0.0F);
      auto shown = line.subspan(begin, end - begin);
      problem.scores(shown, [&](int i) { return corner.moved(row, static_cast<int>(key) + begin + i); });
      states[row].exponentiate(shown, problem.scores, output_row(row));
    }
    cpu::combine_rows(scores.data(), v.data(), output.data(), rows, vo_size, count);
  }

  const Matrix& sinks = problem.sinks;
  const float sink = sinks.data == nullptr ? -infinity : load_element(sinks.at(0, 0, head), sinks.dtype);
  for (int row = 0; row < rows; ++row) {
    const float lse = states[row].finish(problem.scores, sink, output_row(row));
    if (problem.lse.data == nullptr) continue;
    store_element(problem.lse.at(query_place.layer, head, queries.start + first_row + row), DType::f32, lse);
  }
  cpu::store_tile(output, {0, first_row, 0, rows, vo_size}, Output(query_place.in(problem.o, queries.length)));
}

}  // namespace

void attention_on_cpu(const AttentionProblem& problem, int threads) {
  std::vector<std::int64_t> first_tiles{0};
  for (int sequence = 0; sequence < problem.sequences; ++sequence) {
    first_tiles.push_back(first_tiles.back() + ceil_div(problem.queries.span(sequence).length, tile_rows));
  }
  const int heads = problem.queries.heads;
  cpu::parallel_for(first_tiles.back() * heads, threads, [&](std::int64_t index) {
    const auto sequence = std::ranges::upper_bound(first_tiles, index / heads) - first_tiles.begin() - 1;
    attend(problem, static_cast<int>(sequence), static_cast<int>(index % heads),
           static_cast<int>(index / heads - first_tiles[sequence]) * tile_rows);
  });
}

}  // namespace tileweft::detail::attention
