#include "runtime/tier_choice.hpp"

#include <algorithm>
#include <cstdlib>

#include "runtime/fail.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail {
namespace {

bool runs_on(Tier tier, int architecture) {
  if (tier == Tier::sm90) return architecture == 90;
  return architecture >= (tier == Tier::sm80 ? 80 : 70);
}

std::string_view gpus_of(Tier tier) {
  if (tier == Tier::sm90) return "Hopper (sm_90)";
  return tier == Tier::sm80 ? "Ampere or later (sm_80)" : "Volta or later (sm_70)";
}

/// Finds the tiers by their 4-bit GEMM kernels, which every tier has.
std::vector<Tier> built_tiers() {
  std::vector<Tier> tiers;
  for (const Tier tier : all_tiers) {
    const std::string prefix = "w4a16_" + std::string(name_of(tier));
    const auto found = all_kernels().lower_bound(prefix);
    if (found != all_kernels().end() && found->first.starts_with(prefix)) tiers.push_back(tier);
  }
  return tiers;
}

}  // namespace

const TierRules& TierRules::of_this_process() {
  static const TierRules rules = [] {
    const char* text = std::getenv("TILEWEFT_ARCH");  // NOLINT(concurrency-mt-unsafe): we never set any.
    return TierRules{built_tiers(), parse_tier(text == nullptr ? "" : text)};
  }();
  return rules;
}

std::optional<Tier> TierRules::choose(int architecture) const {
  std::optional<Tier> best;
  for (const Tier tier : built) {
    if (runs_on(tier, architecture) && forced.value_or(tier) == tier) best = std::max(best.value_or(tier), tier);
  }
  return best;
}

Tier TierRules::require(std::string_view operation, Device device, const driver::GpuInfo& info, Tier least) const {
  const std::optional<Tier> tier = choose(info.architecture);
  if (tier && *tier >= least) return *tier;
  const auto refuse = [&](const std::string& why) {
    return Error(ErrorKind::unsupported, fmt::format("{}: {} ({}) is sm_{}, but {}", operation, name_of(device),
                                                     info.name, info.architecture, why));
  };
  if (!runs_on(least, info.architecture)) throw refuse(fmt::format("this needs {}", gpus_of(least)));
  if (!forced) throw refuse("this build has no kernels for it; add it to CMAKE_CUDA_ARCHITECTURES");
  const std::string setting = fmt::format("TILEWEFT_ARCH is {}", name_of(*forced));
  if (*forced < least) throw refuse(fmt::format("{}, and this needs {}", setting, gpus_of(least)));
  if (!runs_on(*forced, info.architecture)) throw refuse(fmt::format("{}, which needs {}", setting, gpus_of(*forced)));
  throw refuse(setting + ", which this build leaves out");
}

std::optional<Tier> parse_tier(std::string_view text) {
  if (text.empty()) return std::nullopt;
  for (const Tier tier : all_tiers) {
    if (text == name_of(tier)) return tier;
  }
  fail(ErrorKind::invalid_argument, "TILEWEFT_ARCH is \"{}\", but must be sm70, sm80 or sm90", text);
}

}  // namespace tileweft::detail
