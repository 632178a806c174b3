#include <bit>
#include <cmath>

#include "quant/formats/host.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace {

using namespace detail;
using namespace detail::quant;

/// A float that rounds to `dtype` as `exact` does. For the narrower types, an inexact one is given an odd last bit,
/// so that it is never taken for a tie.
float before_rounding(double exact, DType dtype) {
  const auto nearest = static_cast<float>(exact);
  if (dtype == DType::f32 || nearest == exact) return nearest;
  const std::uint32_t truncated = std::bit_cast<std::uint32_t>(nearest) - (std::abs(nearest) > std::abs(exact) ? 1 : 0);
  return std::bit_cast<float>(truncated | 1U);
}

/// A group has only 16 values, so each is rounded once and then looked up. `Bits` is as wide as an element.
template <class Bits>
void dequantize_band(const WeightData& weight, std::int64_t batch, Range outputs, const Matrix& to) {
  std::vector<Bits> values(weight.groups * 16);
  for (std::int64_t n = outputs.begin; n < outputs.end; ++n) {
    const std::int64_t row = batch * weight.n + n;
    for (std::int64_t group = 0; group < weight.groups; ++group) {
      const double scale = weight.scale(row, group);
      const double zero = weight.zero(row, group);
      for (int code = 0; code < 16; ++code) {
        // The product is exact: 24 bits of scale by at most 29 of difference.
        store_element(reinterpret_cast<std::byte*>(&values[group * 16 + code]), to.dtype,
                      before_rounding(scale * (weight.is_e2m1 ? e2m1_value(code) : code - zero), to.dtype));
      }
    }
    const std::uint32_t* codes = weight.row_codes(row);
    Bits* line = reinterpret_cast<Bits*>(to.at(batch, n, 0));
    std::uint32_t word = 0;
    for (std::int64_t input = 0; input < weight.k; ++input) {
      word = input % codes_per_word == 0 ? codes[input / codes_per_word] : word >> 4U;
      line[input * to.column_stride] = values[std::int64_t{weight.group_of[input]} * 16 + (word & 15U)];
    }
  }
}

}  // namespace

void dequantize(const QuantizedWeight& weight, const Tensor& out) {
  Arguments arguments = host_arguments("dequantize");
  require_on_host(arguments, "out", out.device);
  const Matrix to = arguments.output("out", out);
  if (out.sizes != weight.sizes()) {
    arguments.reject("out is {}, but the weight is {}", shape_text(out.sizes), shape_text(weight.sizes()));
  }
  if (to.empty()) return;
  const auto write = to.dtype == DType::f32 ? dequantize_band<std::uint32_t> : dequantize_band<std::uint16_t>;
  for_each_band(weight.data(), [&](std::int64_t batch, Range outputs) { write(weight.data(), batch, outputs, to); });
}

}  // namespace tileweft
