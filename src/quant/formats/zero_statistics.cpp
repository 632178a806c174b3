#include "quant/formats/zero_statistics.hpp"

#include <algorithm>
#include <cmath>

#include "quant/formats/host.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::quant {
namespace {

using Group = ExcessSample::Group;

/// They give the mean to 0.01 of a step, in about a millisecond.
constexpr std::int64_t sampled_codes = 1 << 18;
/// Of the codes of normally distributed weights. Few codes may seem to vary less by chance.
constexpr double usual_variance = 9;
/// Between that and the 21 of random codes, which uniformly distributed weights have too.
constexpr double flat_variance = 16;
/// Of a group's mean code against its zero. It is 0 for random codes, and 0.45 or more for rounded weights.
constexpr double least_slope = 0.2;
/// How far trained weights stray from each ideal, however many are sampled.
constexpr double mean_bias = 0.1;
constexpr double trend_bias = 0.15;
constexpr double group_bias = 0.2;

constexpr double square(double value) { return value * value; }

/// The word that holds the zero of this row, which counts through the whole batch.
std::uint32_t zero_word(const WeightLayout& layout, std::int64_t row, std::int64_t group) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only weights with zeros are judged.
  return load_word(layout.zeros->at(row / layout.n, row % layout.n / codes_per_word, group));
}

std::uint32_t zero_in(std::uint32_t word, const WeightLayout& layout, std::int64_t row) {
  return code_at(&word, row % layout.n % codes_per_word);
}

/// The sums of a row's groups. One that says nothing has no codes: it is dead, or its zero is at an end of the range.
std::vector<Group> groups_of(const WeightLayout& layout, std::int64_t row) {
  std::vector<Group> groups(layout.groups());
  for (std::int64_t group = 0; group < layout.groups(); ++group) {
    groups[group].zero = static_cast<int>(zero_in(zero_word(layout, row, group), layout, row));
    groups[group].scale =
        std::abs(load_element(layout.scales.at(row / layout.n, row % layout.n, group), layout.scales.dtype));
  }
  for (std::int64_t first = 0; first < layout.k; first += codes_per_word) {
    const std::uint32_t word = load_word(layout.codes.at(row / layout.n, row % layout.n, first / codes_per_word));
    for (std::int64_t input = first; input < std::min(first + codes_per_word, layout.k); ++input) {
      const std::int64_t group = layout.g_idx.empty() ? input / layout.group_length : layout.g_idx[input];
      const int excess = static_cast<int>(code_at(&word, input - first)) - groups[group].zero;
      groups[group].codes += 1;
      groups[group].sum += excess;
      groups[group].squares += excess * excess;
    }
  }
  for (Group& group : groups) {
    const bool is_dead = !std::isnormal(group.scale) || group.squares * group.codes == square(group.sum);
    if (is_dead || group.zero == 0 || group.zero == 15) group = {.is_one_sided = !is_dead};
  }
  return groups;
}

}  // namespace

std::array<std::int64_t, 16> count_stored_zeros(const WeightLayout& layout) {
  std::array<std::int64_t, 16> counts{};
  const Matrix zeros = layout.zeros.value_or(Matrix());
  for (std::int64_t batch = 0; batch < zeros.batches; ++batch) {
    for (std::int64_t group = 0; group < zeros.columns; ++group) {
      for (std::int64_t row = 0; row < zeros.rows; ++row) {
        const std::uint32_t word = load_word(zeros.at(batch, row, group));
        const std::int64_t used = std::min<std::int64_t>(codes_per_word, layout.n - row * codes_per_word);
        for (std::int64_t index = 0; index < used; ++index) ++counts[code_at(&word, index)];
      }
    }
  }
  return counts;
}

void ExcessSample::add(const WeightLayout& layout) {
  const std::int64_t all_rows = layout.codes.batches * layout.n;
  if (layout.k == 0) return;
  const std::int64_t rows = std::min(all_rows, ceil_div(sampled_codes, layout.k));
  std::vector<Group> compared;
  for (std::int64_t index = 0; index < rows; ++index) {
    for (const Group& group : groups_of(layout, index * all_rows / rows)) {
      one_sided_groups_ += group.is_one_sided ? 1 : 0;
      if (group.codes == 0) continue;
      groups_ += 1;
      zeros_ += group.codes * group.zero;
      zero_squares_ += group.codes * square(group.zero);
      zero_products_ += group.sum * group.zero;
      codes_ += group.codes;
      sum_ += group.sum;
      squares_ += group.squares;
      group_squares_ += square(group.sum) / group.codes;
      compared.push_back(group);
    }
    // Rows may each have a mean of their own, so groups are compared only within a row.
    add_trend(compared);
    compared.clear();
  }
}

void ExcessSample::add_trend(const std::vector<Group>& groups) {
  const auto average = [&](const auto& value_of) {
    double total = 0;
    double codes = 0;
    for (const Group& group : groups) {
      total += group.codes * value_of(group);
      codes += group.codes;
    }
    return total / std::max(codes, 1.0);
  };
  const double usual_scale = average([](const Group& group) { return group.scale; });
  // The limits keep one group with an outlier from outweighing the rest.
  const auto inverse = [&](const Group& group) { return std::clamp(usual_scale / group.scale, 0.5, 2.0); };
  const double usual_inverse = average(inverse);
  for (const Group& group : groups) {
    const double deviation = inverse(group) / usual_inverse - 1;
    inverse_squares_ += group.codes * square(deviation);
    inverse_products_ += group.sum * deviation;
  }
}

bool ExcessSample::is_centred() const {
  if (groups_ <= one_sided_groups_) return false;
  const double variance = squares_ / codes_ - square(mean());
  const double between_groups = group_squares_ / codes_ - square(mean());
  return variance > 0.25 && between_groups - variance * groups_ / codes_ < 4;
}

ExcessSample::Answer ExcessSample::follows_zeros() const {
  const double within_groups = (squares_ - group_squares_) / (codes_ - groups_);
  const bool is_flat = within_groups > flat_variance;
  const double spread = zero_squares_ - square(zeros_) / codes_;
  if (spread < 1) return is_flat ? Answer::perhaps : Answer::yes;
  const double slope = 1 + (zero_products_ - zeros_ * mean()) / spread;
  const double margin = 3 * std::sqrt(within_groups / spread);
  if (!is_flat) return slope + margin > least_slope ? Answer::yes : Answer::no;
  if (slope > std::max(margin, least_slope)) return Answer::yes;
  return slope + margin > 3 * least_slope ? Answer::perhaps : Answer::no;
}

double ExcessSample::error() const {
  const double variance = std::max(squares_ / codes_ - square(mean()), usual_variance);
  return std::sqrt(std::max(variance / codes_, (group_squares_ / codes_ - square(mean())) / groups_));
}

double ExcessSample::odds_from_mean() const { return (mean() - 0.5) / (square(error()) + square(mean_bias)); }

double ExcessSample::odds_from_scales() const {
  if (inverse_squares_ < 1e-9) return 0;
  const double own_mean = inverse_products_ / inverse_squares_;
  return (mean() - own_mean - 0.5) / (square(error()) * codes_ / inverse_squares_ + square(trend_bias));
}

DisputedZeros weigh_disputed_zeros(const WeightLayout& layout) {
  constexpr int most_rows = 256;
  DisputedZeros disputed;
  if (count_stored_zeros(layout)[15] == 0) return disputed;
  int rows = 0;
  for (std::int64_t row = 0; row < layout.codes.batches * layout.n && rows < most_rows; ++row) {
    std::vector<Group> groups;
    for (std::int64_t group = 0; group < layout.groups(); ++group) {
      const std::uint32_t word = zero_word(layout, row, group);
      const std::uint32_t stored = zero_in(word, layout, row);
      if (zero_in(word + 0x11111111U, layout, row) == (stored + 1) % 16) continue;
      disputed.any = true;
      if (stored >= 14) continue;  // Either reading gives a group whose weights have one sign.
      if (groups.empty()) groups = groups_of(layout, row);
      const Group& sums = groups[group];
      if (sums.codes == 0) continue;
      // The mean excess is 2 after a borrow and 1 after a wrap. No one group may count for more than a clear case.
      const double mean = sums.sum / sums.codes;
      const double variance = std::max(sums.squares / sums.codes - square(mean), usual_variance);
      disputed.odds += std::clamp(mean - 1.5, -1.0, 1.0) / (variance / sums.codes + square(group_bias));
    }
    rows += groups.empty() ? 0 : 1;
  }
  if (disputed.odds != 0) {
    ExcessSample sample;
    sample.add(layout);
    if (!sample.is_centred() || std::abs(sample.mean() - 1) > 0.25 + 2 * sample.error()) disputed.odds = 0;
  }
  return disputed;
}

}  // namespace tileweft::detail::quant
