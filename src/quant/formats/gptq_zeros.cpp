#include "quant/formats/gptq_zeros.hpp"

#include <cmath>
#include <numbers>
#include <numeric>

#include "quant/formats/weight.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::quant {
namespace {

using Counts = std::array<std::int64_t, 16>;

/// Whatever the size of a weight, chance reaches odds of x less often than a normal variable reaches sqrt(2 x).
constexpr double clear_odds = 6;
/// For a second test, or for what every maintained tool does.
constexpr double confirming_odds = 3;

/// The version that the data points to, or 0.
struct Verdict {
  int version = 0;
  /// Whether it is sure enough to overrule a label.
  bool is_certain = false;
};

std::int64_t total(const Counts& counts) { return std::reduce(counts.begin(), counts.end()); }

/// The version in which every zero would be 8, or 0.
int symmetric_version(const Counts& counts) {
  if (counts[7] == total(counts)) return 1;
  return counts[8] == total(counts) ? 2 : 0;
}

/// An asymmetric weight may have all its zeros at 7 or 9 too: by chance if they are few, or if it was clipped.
Verdict judge_symmetric(int version, std::int64_t zeros, const ExcessSample& sample) {
  constexpr std::int64_t beyond_chance = 16;
  if (!sample.is_centred()) return {zeros >= codes_per_word ? version : 0};
  const double towards_other = version == 1 ? 1 - sample.mean() : sample.mean();
  const bool fits_other = towards_other > std::max(0.65, 0.5 + sample.error()) && towards_other < 1.5;
  if (fits_other && towards_other > 0.5 + 3 * sample.error()) return {};
  if (zeros >= beyond_chance) return {version, std::abs(towards_other) + 2 * sample.error() < 0.4};
  const double from_mean = version == 1 ? sample.odds_from_mean() : -sample.odds_from_mean();
  return {from_mean + static_cast<double>(zeros) * std::numbers::ln2 >= clear_odds ? version : 0};
}

Verdict judge_asymmetric(const ExcessSample& sample) {
  if (!sample.is_centred() || sample.follows_zeros() == ExcessSample::Answer::no) return {};
  if (std::abs(sample.mean() - 0.5) > 1 || std::abs(sample.odds_from_mean()) < clear_odds) return {};
  const int version = sample.mean() > 0.5 ? 1 : 2;
  const double from_scales = version == 1 ? sample.odds_from_scales() : -sample.odds_from_scales();
  if (from_scales >= clear_odds) return {version, sample.follows_zeros() == ExcessSample::Answer::yes};
  const bool fits = std::abs(sample.mean() - (2 - version)) <= 0.25 + 2 * sample.error();
  return {fits && from_scales > -clear_odds ? version : 0};
}

Verdict judge(const WeightLayout& layout, const Counts& counts, const GptqContext& context) {
  const int label = layout.format == QuantFormat::gptq ? 1 : 2;
  const int symmetric = symmetric_version(counts);
  if (symmetric != 0 && (symmetric == label || context.is_symmetric || !context.is_labelled)) return {symmetric, true};
  if (symmetric == 0 && context.sample.valid()) return judge_asymmetric(context.sample.get());
  ExcessSample sample;
  sample.add(layout);
  return symmetric == 0 ? judge_asymmetric(sample) : judge_symmetric(symmetric, total(counts), sample);
}

GptqZeros borrow_or_wrap(std::string_view operation, const WeightLayout& layout, const GptqContext& context) {
  if (context.borrows) return GptqZeros::borrow;
  const DisputedZeros disputed = weigh_disputed_zeros(layout);
  if (!disputed.any) return GptqZeros::borrow;
  const double odds = context.borrow_odds.valid() ? context.borrow_odds.get() : disputed.odds;
  if (odds >= confirming_odds) return GptqZeros::borrow;
  if (odds <= -clear_odds) return GptqZeros::wrap;
  fail(
      ErrorKind::invalid_argument,
      "{}: some zeros of GPTQ version 1 are stored as 15, after which writers store the next zeros differently, and "
      "the codes do not show how; set gptq_zeros to borrow for GPTQModel and auto-round, to add_one to match AutoGPTQ, "
      "or to wrap",
      operation);
}

}  // namespace

GptqZeros choose_gptq_zeros(std::string_view operation, const WeightLayout& layout, GptqZeros requested,
                            const GptqContext& context) {
  if (!is_gptq(layout.format) || !layout.zeros || layout.zeros->empty()) return GptqZeros::as_stored;
  const int label = layout.format == QuantFormat::gptq ? 1 : 2;
  const bool is_automatic = requested == GptqZeros::automatic;
  if (requested == GptqZeros::as_stored || (!is_automatic && label == 1)) return requested;

  const Counts counts = count_stored_zeros(layout);
  const Verdict verdict = judge(layout, counts, context);
  constexpr std::string_view remedy = "set gptq_zeros to borrow if it is version 1, or to as_stored if it is version 2";
  if (verdict.version == 0 && !context.is_labelled) {
    fail(ErrorKind::invalid_argument,
         "{}: the config has no checkpoint_format, and the codes do not show which version of GPTQ this is; {}",
         operation, remedy);
  }
  if (verdict.version == 3 - label && !verdict.is_certain && context.is_labelled && is_automatic) {
    fail(ErrorKind::invalid_argument,
         "{}: the tensors are given as GPTQ version {}, but look like version {}, and the codes do not settle it; {}",
         operation, label, verdict.version, remedy);
  }
  if ((verdict.version == 0 ? label : verdict.version) == 2) return GptqZeros::as_stored;
  if (!is_automatic) return requested;
  return counts[15] == 0 ? GptqZeros::borrow : borrow_or_wrap(operation, layout, context);
}

bool resembles_version_1(const WeightLayout& layout) {
  const Counts counts = count_stored_zeros(layout);
  return total(counts) > 0 && judge(layout, counts, {}).version == 1;
}

}  // namespace tileweft::detail::quant
