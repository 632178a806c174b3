#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "quant/formats/layout.hpp"

// What the codes of a weight in GPTQ's layout say about its stored zeros. Trained weights have a mean near 0, so the
// codes of each group have a mean near its true zero. Odds are natural logarithms, and distances are in steps of code.

namespace tileweft::detail::quant {

/// How often each value is stored among the integer zeros, without their padding.
std::array<std::int64_t, 16> count_stored_zeros(const WeightLayout& layout);

/// Sums over a sample of rows, of each code less its stored zero: its *excess*. The mean excess is near 1 in version 1,
/// which stores each zero less one, and near 0 in version 2.
class ExcessSample {
 public:
  enum class Answer : std::uint8_t { no, perhaps, yes };

  /// Adds evenly spaced rows of a weight, the same ones on every call.
  void add(const WeightLayout& layout);

  /// Whether the codes spread around the zeros of their own groups, unlike those of constant, one-sided or random
  /// weights. If not, the other methods mean nothing.
  [[nodiscard]] bool is_centred() const;
  /// Whether a group's codes move with its zero. Random codes beside zeros of 6 to 9 would pass for centred.
  [[nodiscard]] Answer follows_zeros() const;
  [[nodiscard]] double mean() const { return sum_ / codes_; }
  /// The standard error of `mean`.
  [[nodiscard]] double error() const;
  /// For version 1 against 2, if the weights' own mean is near 0.
  [[nodiscard]] double odds_from_mean() const;
  /// For version 1 against 2, whatever the weights' own mean is. That mean is worth fewer steps in a group with a
  /// larger scale, while a zero that is stored less one is a whole step off in every group.
  [[nodiscard]] double odds_from_scales() const;

  struct Group {
    double codes = 0;
    double sum = 0;
    double squares = 0;
    double scale = 0;
    int zero = 0;
    bool is_one_sided = false;
  };

 private:
  void add_trend(const std::vector<Group>& groups);

  double groups_ = 0;
  double one_sided_groups_ = 0;
  double codes_ = 0;
  double sum_ = 0;
  double squares_ = 0;
  double group_squares_ = 0;  ///< As `squares_`, with each excess replaced by its group's mean.
  /// For a regression of the excess on the zero.
  double zeros_ = 0;
  double zero_squares_ = 0;
  double zero_products_ = 0;
  /// For a regression of the excess on the inverse of the scale.
  double inverse_squares_ = 0;
  double inverse_products_ = 0;
};

/// The zeros of version 1 that `GptqZeros::borrow` and `GptqZeros::wrap` read differently.
struct DisputedZeros {
  bool any = false;
  /// For borrow against wrap.
  double odds = 0;
};

DisputedZeros weigh_disputed_zeros(const WeightLayout& layout);

}  // namespace tileweft::detail::quant
