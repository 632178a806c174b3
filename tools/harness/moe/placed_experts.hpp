#pragma once

#include <vector>

#include "tileweft/moe.hpp"
#include "tools/harness/moe/placed_weights.hpp"
#include "tools/harness/verdict.hpp"

namespace tileweft::harness {

struct ExpertsSpec {
  std::int64_t tokens = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  int experts = 1;
  int top_k = 1;
  DType dtype = DType::bf16;
  std::optional<WeightSpec> quantized = std::nullopt;
  bool has_biases = false;
  bool has_c = false;
  ExpertsOptions options = {};  ///< Without tensors.
  float skew = 0;               ///< The spread of a bias that each expert's logits get.
  Storage tokens_storage = {};
  Storage weights_storage = {};
  std::uint64_t seed = 0;
};

/// A random layer on its device, with routes from `route`, and a result that is full of NaN.
struct PlacedExperts {
  PlacedExperts(const ExpertsSpec& spec, Device device);

  /// The same tokens and weights, with other logits and another result.
  [[nodiscard]] PlacedExperts with_other_routes(std::uint64_t number) const;

  void route(const Launch& launch = {}) const {
    tileweft::route(logits.view(), ids.view(), weights.view(), {}, launch);
  }
  void run(const Launch& launch = {}) const {
    experts(x.view(), routes(), expert_weights(), y.view(), options(), launch);
  }

  [[nodiscard]] Routes routes() const { return {ids.view(), weights.view()}; }
  [[nodiscard]] ExpertWeights expert_weights() const {
    return {gate_up.weights, down.weights, view_of(gate_up_bias), view_of(down_bias)};
  }
  [[nodiscard]] ExpertsOptions options() const;

  /// Compares `y` with the fp64 definition, for the routes that are on the device.
  [[nodiscard]] Verdict verify(const VerifyOptions& how = {}) const;

  ExpertsSpec spec;
  Array x;
  Array logits;
  Array ids;
  Array weights;
  PlacedGroupWeights gate_up;
  PlacedGroupWeights down;
  std::optional<Array> gate_up_bias;
  std::optional<Array> down_bias;
  std::optional<Array> c;
  Array y;
};

}  // namespace tileweft::harness
