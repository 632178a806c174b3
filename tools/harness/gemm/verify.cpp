#include "tools/harness/gemm/verify.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>
#include <set>
#include <vector>

#include "cpu/parallel_for.hpp"
#include "cpu/tiles.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::harness {
namespace {

using Indices = std::vector<std::int64_t>;

/// Any 128 neighbours hold a whole run of 64, wherever a rank's tiles start.
constexpr int widest_spacing = 64;

/// One index at random from each run of `spacing`, and both ends of every shard, where tiles may be thin.
Indices sample(std::int64_t size, int spacing, int ranks, std::uint64_t seed) {
  std::set<std::int64_t> chosen;
  for (std::int64_t run = 0; run < size; run += spacing) {
    chosen.insert(run +
                  static_cast<std::int64_t>(random_bits(seed, run) % std::min<std::int64_t>(spacing, size - run)));
  }
  for (int rank = 0; rank < ranks; ++rank) {
    const Range shard = shard_range(size, rank, ranks);
    if (shard.size() > 0) chosen.insert({shard.begin, shard.end - 1});
  }
  return {chosen.begin(), chosen.end()};
}

class Checker {
 public:
  Checker(const GemmData& data, const Sharding& sharding, std::optional<double> eps)
      : problem_(data.problem()),
        split_(sharding.k_split(data.spec)),
        eps_(eps),
        as_tf32_(data.spec.is_tf32 && data.spec.dtype == DType::f32) {}

  /// Checks every output at one of `rows` and one of `columns`.
  void check(std::int64_t batch, std::span<const std::int64_t> rows, std::span<const std::int64_t> columns) {
    std::vector<std::vector<float>> b_rows;
    for (const std::int64_t column : columns)
      b_rows.push_back(detail::dense::reference_row(problem_.b, batch, column, as_tf32_));
    for (const std::int64_t row : rows) {
      const std::vector<float> a_row = detail::dense::reference_row(problem_.a, batch, row, as_tf32_);
      for (std::size_t i = 0; i < columns.size(); ++i) {
        compare({batch, row, columns[i]}, reference_output(problem_, split_, batch, row, columns[i], a_row, b_rows[i]));
      }
    }
  }

  /// An output that was never written is still NaN, or in i32 -1. One from each window is enough to fail on.
  void check_nans() {
    detail::cpu::for_each_window(problem_.d(), host_threads(), [&](const detail::cpu::Window& window) {
      std::vector<float> tile;
      detail::cpu::load_tile(problem_.d(), window, tile);
      const auto at =
          std::ranges::find_if(
              tile, [&](float value) { return is_exact() ? std::bit_cast<int>(value) == -1 : std::isnan(value); }) -
          tile.begin();
      if (at == std::ssize(tile)) return;
      check(window.batch, std::array{window.row + at / window.columns},
            std::array{window.column + at % window.columns});
    });
  }

  [[nodiscard]] const Verdict& verdict() const { return verdict_; }

 private:
  using Place = std::array<std::int64_t, 3>;

  [[nodiscard]] bool is_exact() const { return problem_.d().dtype == DType::i32; }

  void compare(const Place& place, const detail::dense::Expected& expected) {
    const detail::Matrix& d = problem_.d();
    const float got = detail::load_element(d.at(place[0], place[1], place[2]), d.dtype);
    const double tolerance = eps_ ? *eps_ * std::max(std::abs(expected.value), expected.typical) : expected.tolerance;
    if (is_exact() ? std::bit_cast<int>(got) == expected.value : is_allowed(got, expected.value, tolerance, d.dtype))
      return;
    const std::scoped_lock lock(mutex_);
    if (verdict_.wrong++ > 0 && first_ < place) return;
    first_ = place;
    verdict_.first_wrong = fmt::format(
        "d[{}, {}, {}] is {}, but should be {:.9g} within {:.2g} before rounding", place[0], place[1], place[2],
        is_exact() ? std::to_string(std::bit_cast<int>(got)) : fmt::to_string(got), expected.value, tolerance);
  }

  detail::dense::GemmProblem problem_;
  detail::dense::KSplit split_;
  std::optional<double> eps_;
  bool as_tf32_;
  std::mutex mutex_;
  Verdict verdict_;
  Place first_{};
};

}  // namespace

Verdict verify(const GemmData& data, const Sharding& sharding, const VerifyOptions& options) {
  const GemmSpec& spec = data.spec;
  int spacing = 1;
  while (spacing < widest_spacing && spec.flops() / 2 / spacing / spacing > options.full_check_products) spacing *= 2;
  const Indices rows = sample(spec.m, spacing, sharding.ranks, spec.seed);
  const Indices columns = sample(spec.n, spacing, sharding.ranks, spec.seed + 1);
  const std::int64_t batches = spec.batches.value_or(1);

  constexpr std::int64_t side = 32;
  const auto group = [&](const Indices& all, std::int64_t index) {
    return std::span(all).subspan(index * side, std::min(side, std::ssize(all) - index * side));
  };
  const std::int64_t down = detail::ceil_div(std::ssize(rows), side);
  const std::int64_t across = detail::ceil_div(std::ssize(columns), side);
  Checker checker(data, sharding, options.eps);
  detail::cpu::parallel_for(batches * down * across, host_threads(), [&](std::int64_t index) {
    checker.check(index / across / down, group(rows, index / across % down), group(columns, index % across));
  });
  if (spacing > 1) checker.check_nans();

  Verdict verdict = checker.verdict();
  verdict.outputs = batches * spec.m * spec.n;
  verdict.checked = batches * std::ssize(rows) * std::ssize(columns);
  verdict.spacing = spacing;
  return verdict;
}

}  // namespace tileweft::harness
