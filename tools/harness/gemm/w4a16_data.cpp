#include "tools/harness/gemm/w4a16_data.hpp"

#include <algorithm>
#include <utility>

#include "cpu/parallel_for.hpp"
#include "gemm/w4a16/plan.hpp"
#include "gemm/w4a16/reference.hpp"

namespace tileweft::harness {
namespace {

using detail::quant::WeightData;

void make_row(WeightData& weight, std::int64_t row, Values values, Zeros zeros, std::uint64_t seed) {
  const std::int64_t words = weight.row_words();
  std::uint32_t* codes = weight.codes.data() + row * words;
  for (std::int64_t i = 0; i < words; ++i) codes[i] = static_cast<std::uint32_t>(random_bits(seed, row * words + i));
  if (words > 0) codes[words - 1] &= ~0U >> (4 * (words * detail::quant::codes_per_word - weight.k));

  const bool exact = values == Values::integers;
  for (std::int64_t i = row * weight.groups; i < (row + 1) * weight.groups; ++i) {
    const std::uint64_t bits = random_bits(seed + 1, i);
    const auto field = [&](unsigned shift, unsigned count) { return static_cast<float>((bits >> shift) % count); };
    const float size = exact ? (1 + field(0, 2)) / 4 : 0.1F + field(0, 1U << 16U) * 0x1p-18F;
    weight.scales[i] = detail::rounded(field(16, 2) == 0 ? size : -size, weight.scale_dtype);
    const float fraction = exact ? field(32, 2) / 2 : field(32, 1024) / 512 - 1;
    if (zeros != Zeros::symmetric)
      weight.zeros[i] = detail::rounded(field(20, 16) + (zeros == Zeros::fractions ? fraction : 0), DType::f16);
  }
}

}  // namespace

QuantizedWeight random_weight(const GemmSpec& spec, const WeightSpec& how) {
  const std::int64_t group_size = how.group_size > 0 ? how.group_size : std::max<std::int64_t>(spec.k, 1);
  const bool batched = spec.batches && how.batched;
  const std::uint64_t seed = random_bits(spec.seed, 1);
  WeightData weight{batched, batched ? *spec.batches : 1,          spec.n,
                    spec.k,  detail::ceil_div(spec.k, group_size), how.scale_dtype};
  for (std::int64_t k = 0; k < spec.k; ++k) {
    weight.group_of.push_back(static_cast<std::int32_t>(k / group_size));
    if (how.act_order) std::swap(weight.group_of[k], weight.group_of[random_bits(seed + 2, k) % (k + 1)]);
  }
  weight.is_e2m1 = how.is_e2m1;
  weight.codes.resize(weight.rows() * weight.row_words());
  weight.scales.resize(weight.rows() * weight.groups);
  weight.zeros.resize(how.zeros == Zeros::symmetric ? 0 : weight.scales.size());
  detail::cpu::parallel_for(weight.rows(), host_threads(),
                            [&](std::int64_t row) { make_row(weight, row, spec.values, how.zeros, seed); });
  return QuantizedWeight(std::make_shared<const WeightData>(std::move(weight)));
}

GemmData defining_gemm(const GemmSpec& spec, const QuantizedWeight& weight, GemmInputs given) {
  const Array& b = given.b.emplace(Device::cpu(), spec.dtype, weight.sizes());
  detail::w4a16::write_reference_weights(weight.data(), detail::as_matrix(b.view()));
  return GemmData(spec, given);
}

PlacedW4a16::PlacedW4a16(const ConstTensor& host_x, const QuantizedWeight& quantized, const ConstTensor& like_y,
                         const GemmOptions& host_options, Device device, const GemmStorage& storage)
    : x(copy_on(device, host_x, storage.a)),
      weight(quantized, device),
      y(device, like_y.dtype, like_y.sizes, storage.d),
      alpha(host_options.alpha),
      beta(host_options.beta),
      activation(host_options.activation) {
  if (host_options.c) c = copy_on(device, *host_options.c, storage.c);
  if (host_options.bias) bias = copy_on(device, *host_options.bias, storage.c);
  y.poison();
}

std::string PlacedW4a16::kernel() const {
  return detail::w4a16::w4a16_kernel_for(x.view(), weight, y.view(), options());
}

double PlacedW4a16::bytes() const {
  return static_cast<double>(x.bytes() + weight.bytes() + y.bytes() + (c && beta != 0 ? c->bytes() : 0) +
                             (bias ? bias->bytes() : 0));
}

}  // namespace tileweft::harness
