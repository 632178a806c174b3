#include "tools/harness/moe/placed_experts.hpp"

#include <fmt/format.h>

#include <cmath>

#include "cpu/parallel_for.hpp"
#include "moe/reference.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::harness {
namespace {

Array host_copy(const Array& array) {
  const Array host(Device::cpu(), array.view().dtype, array.view().sizes);
  array.copy_to(host.view());
  return host;
}

Array skewed_logits(const ExpertsSpec& spec) {
  const std::int64_t experts = spec.options.all_experts.value_or(spec.options.first_expert + spec.experts);
  const Array logits = random_array(DType::f32, {spec.tokens, experts}, Values::normal, spec.seed + 3);
  const Array favour = random_array(DType::f32, {experts}, Values::normal, spec.seed + 4);
  for (std::int64_t i = 0; i < spec.tokens * experts; ++i)
    static_cast<float*>(logits.view().data)[i] +=
        spec.skew * static_cast<const float*>(favour.view().data)[i % experts];
  return logits;
}

}  // namespace

PlacedExperts::PlacedExperts(const ExpertsSpec& spec, Device device)
    : spec(spec),
      logits(copy_on(device, skewed_logits(spec).view())),
      ids(device, DType::i32, {spec.tokens, spec.top_k}, spec.tokens_storage),
      weights(device, DType::f32, {spec.tokens, spec.top_k}, spec.tokens_storage),
      gate_up({.n = 2 * spec.intermediate,
               .k = spec.hidden,
               .batches = spec.experts,
               .dtype = spec.dtype,
               .seed = spec.seed + 1},
              spec.quantized, device, spec.weights_storage),
      down({.n = spec.hidden,
            .k = spec.intermediate,
            .batches = spec.experts,
            .dtype = spec.dtype,
            .seed = spec.seed + 2},
           spec.quantized, device, spec.weights_storage),
      y(device, spec.dtype, {spec.tokens, spec.hidden}, spec.tokens_storage) {
  std::uint64_t seed = spec.seed + 5;
  const auto noise = [&](const Dims& sizes) {
    return copy_on(device, random_array(spec.dtype, sizes, Values::normal, seed++).view(), spec.tokens_storage);
  };
  x = noise(y.view().sizes);
  if (spec.has_biases) gate_up_bias = noise({spec.experts, 2 * spec.intermediate});
  if (spec.has_biases) down_bias = noise({spec.experts, spec.hidden});
  if (spec.has_c) c = noise(y.view().sizes);
  y.poison();
  route();
}

PlacedExperts PlacedExperts::with_other_routes(std::uint64_t number) const {
  const Device device = x.view().device;
  PlacedExperts other = *this;
  other.spec.seed += 16 * number;
  other.logits = copy_on(device, skewed_logits(other.spec).view());
  for (Array* written : {&other.ids, &other.weights, &other.y})
    *written = Array(device, written->view().dtype, written->view().sizes);
  return other;
}

ExpertsOptions PlacedExperts::options() const {
  ExpertsOptions options = spec.options;
  options.c = view_of(c);
  return options;
}

Verdict PlacedExperts::verify(const VerifyOptions& how) const {
  using namespace detail;
  std::vector<Array> copies;
  const auto on_host = [&](const std::optional<Array>& array) {
    return array ? as_matrix(copies.emplace_back(host_copy(*array)).view()) : Matrix{};
  };
  const moe::ReferenceLayer layer{on_host(x),
                                  on_host(ids),
                                  on_host(weights),
                                  as_matrix(gate_up.host.view()),
                                  as_matrix(down.host.view()),
                                  on_host(gate_up_bias),
                                  on_host(down_bias),
                                  on_host(c),
                                  spec.options};
  const Matrix found = on_host(y);
  const double products = 3 * element_count({spec.tokens, spec.top_k, spec.hidden, spec.intermediate});
  Verdict verdict{.outputs = spec.tokens * spec.hidden,
                  .spacing = static_cast<int>(products / how.full_check_products) + 1,
                  .first_wrong = {}};
  std::vector<std::vector<moe::Expected>> expected(ceil_div(spec.tokens, verdict.spacing));
  cpu::parallel_for(std::ssize(expected), host_threads(),
                    [&](std::int64_t i) { expected[i] = moe::reference_token(layer, i * verdict.spacing); });
  for (std::int64_t token = 0; token < spec.tokens; token += verdict.spacing) {
    for (std::int64_t column = 0; column < spec.hidden; ++column, ++verdict.checked) {
      const auto [value, typical] = expected[token / verdict.spacing][column];
      const float got = load_element(found.at(0, token, column), found.dtype);
      // The factors, the gated values and each expert's output may all be rounded to the tokens' type.
      const double share = how.eps.value_or(spec.dtype == DType::bf16 ? 0x1p-5 : 0x1p-8);
      if (std::isnan(value) ? std::isnan(got) : is_allowed(got, value, share * typical, found.dtype)) continue;
      if (verdict.wrong++ == 0)
        verdict.first_wrong = fmt::format("y[{}, {}] is {}, but should be {}", token, column, got, value);
    }
  }
  return verdict;
}

}  // namespace tileweft::harness
