#pragma once

#include "tests/support/closeness.hpp"
#include "tests/support/w4a16_trial.hpp"
#include "tools/harness/moe/placed_experts.hpp"

namespace tileweft::test {

inline constexpr ExpertsOptions gpt_oss_gating{
    .gating = Gating::interleaved, .limit = 1.5, .gate_scale = 1.702, .up_offset = 1};

inline ExpertsSpec any_experts_spec(Dice& dice, int most_tokens) {
  const bool is_aligned = dice.between(0, 2) > 0;
  const auto size = [&](int most) { return is_aligned ? 8 * dice.between(1, most / 8) : dice.size(most); };
  const auto storage = [&] { return is_aligned ? Storage{.margin = 64} : dice.storage(); };
  ExpertsSpec spec{.tokens = dice.size(most_tokens),
                   .hidden = size(150),
                   .intermediate = size(150),
                   .experts = dice.between(1, 6),
                   .dtype = dice.pick({DType::f16, DType::bf16}),
                   .has_biases = dice.flip(),
                   .has_c = dice.flip(),
                   .options = dice.flip() ? gpt_oss_gating : ExpertsOptions{dice.activation()},
                   .skew = dice.pick({0.0F, 3.0F}),
                   .tokens_storage = storage(),
                   .weights_storage = storage(),
                   .seed = static_cast<std::uint64_t>(dice.between(0, 1 << 20))};
  spec.top_k = dice.between(1, std::min(spec.experts, 3));
  spec.options.gating = dice.pick({Gating::halves, Gating::interleaved});
  if (dice.between(0, 3) == 0) spec.weights_storage.layout = Layout::column_major;
  if (dice.between(0, 3) == 0)
    spec.quantized = dice.flip() ? WeightSpec{.group_size = 32, .is_e2m1 = true} : any_weight_spec(dice);
  if (spec.quantized) spec.quantized->batched = true;
  return spec;
}

inline testing::AssertionResult is_right(const PlacedExperts& layer) {
  const Verdict verdict = layer.verify();
  if (verdict.passed() && layer.y.gaps_are_intact()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << (verdict.passed() ? "memory outside y was written" : verdict.text());
}

/// Runs it with a workspace that is full of NaN.
inline testing::AssertionResult runs_right(const PlacedExperts& layer, int sm_limit = 0) {
  const std::size_t bytes =
      experts_workspace_bytes(layer.x.view(), layer.routes(), layer.expert_weights(), layer.y.view(), layer.options());
  const Array workspace = poisoned(layer.x.view().device, DType::f16, {static_cast<std::int64_t>(bytes / 2)});
  layer.run({nullptr, {workspace.view().data, bytes}, sm_limit});
  return is_right(layer);
}

inline void set_ids(const PlacedExperts& layer, const std::vector<int>& ids) {
  layer.ids.assign({ids.data(), DType::i32, Device::cpu(), layer.ids.view().sizes});
}

}  // namespace tileweft::test
