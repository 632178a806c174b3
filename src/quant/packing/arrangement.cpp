#include "quant/packing/arrangement.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>

#include "runtime/arithmetic.hpp"

namespace tileweft::detail::quant {
namespace {

Arrangement blank(const WeightTile& weight_tile, bool gathers, std::int64_t steps) {
  return {weight_tile, gathers, std::vector(steps * WeightTile::depth, -1),
          std::vector(steps * weight_tile.scale_groups(), -1)};
}

std::optional<Arrangement> in_order(std::span<const std::int32_t> group_of, const WeightTile& weight_tile) {
  Arrangement result = blank(weight_tile, false, ceil_div(std::ssize(group_of), WeightTile::depth));
  for (int k = 0; k < std::ssize(group_of); ++k) {
    std::int32_t& group = result.quant_groups[weight_tile.scale_group_of(k)];
    if (group >= 0 && group != group_of[k]) return std::nullopt;
    group = group_of[k];
    result.columns[k] = k;
  }
  return result;
}

/// The inputs of each quantisation group.
using Members = std::vector<std::vector<std::int32_t>>;

/// A number of scale groups for each run.
using RunCounts = std::array<std::int64_t, largest_weight_tile.runs>;

/// The scale groups that each quantisation group takes, when the inputs are sorted by group.
class Allotment {
 public:
  Allotment(const Members& members, const WeightTile& weight_tile)
      : weight_tile_(weight_tile), positions_(weight_tile.scale_groups()) {
    for (int position = 0; position < WeightTile::depth; ++position)
      positions_[weight_tile.scale_group_of(position)].push_back(position);
    for (const auto& inputs : members) {
      const RunCounts taken = weight_tile.runs == 3 ? take_uneven(std::ssize(inputs)) : take_equal(std::ssize(inputs));
      std::ranges::transform(used_, taken, used_.begin(), std::plus());
      taken_.push_back(taken);
    }
  }

  [[nodiscard]] std::int64_t bytes() const { return steps() * weight_tile_.bytes(); }

  [[nodiscard]] Arrangement arrange(const Members& members) const {
    Arrangement result = blank(weight_tile_, true, steps());
    RunCounts next{};
    for (int group = 0; group < std::ssize(members); ++group) {
      auto input = members[group].begin();
      for (int run = 0; run < weight_tile_.runs; ++run) {
        for (const std::int64_t end = next[run] + taken_[group][run]; next[run] < end; ++next[run]) {
          const std::int64_t scale_group = next[run] * weight_tile_.runs + run;
          result.quant_groups[scale_group] = group;
          for (const int position : positions_[scale_group % weight_tile_.scale_groups()]) {
            if (input != members[group].end())
              result.columns[scale_group / weight_tile_.scale_groups() * WeightTile::depth + position] = *input++;
          }
        }
      }
    }
    return result;
  }

 private:
  [[nodiscard]] std::int64_t steps() const {
    return ceil_div(std::ranges::max(used_), weight_tile_.scale_groups() / weight_tile_.runs);
  }
  [[nodiscard]] std::int64_t size(int run) const { return std::ssize(positions_[run]); }

  /// For runs of equal length: takes scale groups from the runs in turn.
  [[nodiscard]] RunCounts take_equal(std::int64_t inputs) const {
    RunCounts taken{};
    const std::int64_t first = std::reduce(used_.begin(), used_.end());
    for (std::int64_t scale_group = first; scale_group < first + ceil_div(inputs, size(0)); ++scale_group)
      ++taken[scale_group % weight_tile_.runs];
    return taken;
  }

  /// For three uneven runs: takes the cheapest scale groups that hold `inputs`. A scale group costs its codes, plus the
  /// size of 8 codes for its scale and zero. Every step has equally many scale groups of each run, so a run's price
  /// rises as its use gets ahead of the others'.
  [[nodiscard]] RunCounts take_uneven(std::int64_t inputs) const {
    const auto price = [&](const RunCounts& taken) {
      double sum = 0;
      for (int run = 0; run < 3; ++run)
        sum +=
            static_cast<double>(size(run) + 8) * std::exp(static_cast<double>(used_[run] + taken[run] - used_[0]) / 4);
      return sum;
    };
    constexpr std::int64_t most_tried = 4;
    RunCounts best{ceil_div(inputs, size(0))};
    for (std::int64_t middle = 0; middle <= most_tried; ++middle) {
      for (std::int64_t small = 0; small <= most_tried; ++small) {
        const std::int64_t rest = std::max<std::int64_t>(inputs - middle * size(1) - small * size(2), 0);
        best = std::ranges::min(best, RunCounts{ceil_div(rest, size(0)), middle, small}, {}, price);
      }
    }
    return best;
  }

  WeightTile weight_tile_;
  std::vector<std::vector<int>> positions_;  ///< The positions in each scale group of a step.
  std::vector<RunCounts> taken_;
  RunCounts used_{};
};

}  // namespace

Arrangement arrange(std::span<const std::int32_t> group_of, std::int64_t groups, WeightTile weight_tile) {
  const auto cut = [&](int runs, bool by_lane) {
    return WeightTile{runs, by_lane, weight_tile.has_zeros, weight_tile.scale_type, weight_tile.is_e2m1};
  };
  for (const int runs : {1, 2, 4}) {
    if (weight_tile.is_e2m1 && runs < 4) continue;
    if (std::optional<Arrangement> result = in_order(group_of, cut(runs, false))) return *std::move(result);
  }
  Members members(groups);
  for (int k = 0; k < std::ssize(group_of); ++k) members[group_of[k]].push_back(k);
  if (weight_tile.is_e2m1) return Allotment(members, cut(4, false)).arrange(members);
  std::vector<Allotment> candidates;
  for (const WeightTile& candidate :
       {cut(1, false), cut(2, false), cut(1, true), cut(2, true), cut(3, true), cut(4, true)})
    candidates.emplace_back(members, candidate);
  return std::ranges::min_element(candidates, {}, &Allotment::bytes)->arrange(members);
}

}  // namespace tileweft::detail::quant
