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

Arrangement blank(const Brick& brick, bool gathers, std::int64_t steps) {
  return {brick, gathers, std::vector(steps * Brick::depth, -1), std::vector(steps * brick.slots(), -1)};
}

std::optional<Arrangement> in_order(std::span<const std::int32_t> group_of, const Brick& brick) {
  Arrangement result = blank(brick, false, ceil_div(std::ssize(group_of), Brick::depth));
  for (int k = 0; k < std::ssize(group_of); ++k) {
    std::int32_t& group = result.slot_groups[brick.slot_of(k)];
    if (group >= 0 && group != group_of[k]) return std::nullopt;
    group = group_of[k];
    result.columns[k] = k;
  }
  return result;
}

/// The inputs of each group.
using Members = std::vector<std::vector<std::int32_t>>;

/// Slots, by run.
using Counts = std::array<std::int64_t, largest_brick.runs>;

/// The slots that each group takes, when the inputs are sorted.
class Allotment {
 public:
  Allotment(const Members& members, const Brick& brick) : brick_(brick), positions_(brick.slots()) {
    for (int position = 0; position < Brick::depth; ++position) positions_[brick.slot_of(position)].push_back(position);
    for (const auto& inputs : members) {
      const Counts taken = brick.runs == 3 ? take_uneven(std::ssize(inputs)) : take_equal(std::ssize(inputs));
      std::ranges::transform(used_, taken, used_.begin(), std::plus());
      taken_.push_back(taken);
    }
  }

  [[nodiscard]] std::int64_t bytes() const { return steps() * brick_.bytes(); }

  [[nodiscard]] Arrangement arrange(const Members& members) const {
    Arrangement result = blank(brick_, true, steps());
    Counts next{};
    for (int group = 0; group < std::ssize(members); ++group) {
      auto input = members[group].begin();
      for (int run = 0; run < brick_.runs; ++run) {
        for (const std::int64_t end = next[run] + taken_[group][run]; next[run] < end; ++next[run]) {
          const std::int64_t slot = next[run] * brick_.runs + run;
          result.slot_groups[slot] = group;
          for (const int position : positions_[slot % brick_.slots()]) {
            if (input != members[group].end())
              result.columns[slot / brick_.slots() * Brick::depth + position] = *input++;
          }
        }
      }
    }
    return result;
  }

 private:
  [[nodiscard]] std::int64_t steps() const { return ceil_div(std::ranges::max(used_), brick_.slots() / brick_.runs); }
  [[nodiscard]] std::int64_t size(int run) const { return std::ssize(positions_[run]); }

  /// The runs are taken in turn.
  [[nodiscard]] Counts take_equal(std::int64_t inputs) const {
    Counts taken{};
    const std::int64_t first = std::reduce(used_.begin(), used_.end());
    for (std::int64_t slot = first; slot < first + ceil_div(inputs, size(0)); ++slot) ++taken[slot % brick_.runs];
    return taken;
  }

  /// The cheapest that hold them. A slot costs its codes, and as much as 8 more for its scale and zero. Every step has
  /// as many of each run, so one grows dearer as it gets ahead.
  [[nodiscard]] Counts take_uneven(std::int64_t inputs) const {
    const auto price = [&](const Counts& taken) {
      double sum = 0;
      for (int run = 0; run < 3; ++run)
        sum +=
            static_cast<double>(size(run) + 8) * std::exp(static_cast<double>(used_[run] + taken[run] - used_[0]) / 4);
      return sum;
    };
    constexpr std::int64_t most_tried = 4;
    Counts best{ceil_div(inputs, size(0))};
    for (std::int64_t middle = 0; middle <= most_tried; ++middle) {
      for (std::int64_t small = 0; small <= most_tried; ++small) {
        const std::int64_t rest = std::max<std::int64_t>(inputs - middle * size(1) - small * size(2), 0);
        best = std::ranges::min(best, Counts{ceil_div(rest, size(0)), middle, small}, {}, price);
      }
    }
    return best;
  }

  Brick brick_;
  std::vector<std::vector<int>> positions_;  ///< Of each slot of a step.
  std::vector<Counts> taken_;
  Counts used_{};
};

}  // namespace

Arrangement arrange(std::span<const std::int32_t> group_of, std::int64_t groups, Brick brick) {
  const auto cut = [&](int runs, bool by_lane) { return Brick{runs, by_lane, brick.has_zeros, brick.scale_type}; };
  for (const int runs : {1, 2, 4}) {
    if (std::optional<Arrangement> result = in_order(group_of, cut(runs, false))) return *std::move(result);
  }
  Members members(groups);
  for (int k = 0; k < std::ssize(group_of); ++k) members[group_of[k]].push_back(k);
  std::vector<Allotment> ways;
  for (const Brick& way : {cut(1, false), cut(2, false), cut(1, true), cut(2, true), cut(3, true), cut(4, true)})
    ways.emplace_back(members, way);
  return std::ranges::min_element(ways, {}, &Allotment::bytes)->arrange(members);
}

}  // namespace tileweft::detail::quant
