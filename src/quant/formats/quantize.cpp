#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "quant/formats/host.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace {

using namespace detail;
using namespace detail::quant;

/// The least value of a 16-bit type that is not below `value`. With a scale rounded down, the extremes would be
/// clipped.
float rounded_up(double value, DType dtype) {
  const float nearest = rounded(static_cast<float>(value), dtype);
  if (nearest >= value) return nearest;
  return dtype == DType::f16 ? from_f16(to_f16(nearest) + 1) : from_bf16(to_bf16(nearest) + 1);
}

/// Floats from 2^23 up are whole numbers, so the addition does the rounding.
std::uint32_t nearest_code(float value) {
  return std::bit_cast<std::uint32_t>(std::min(std::max(value, 0.0F), 15.0F) + 0x1p23F) & 15U;
}

void quantize_row(std::span<const float> values, std::int64_t length, std::int64_t row, WeightData& weight) {
  const bool symmetric = weight.zeros.empty();
  std::uint32_t* codes = weight.codes.data() + row * weight.row_words();
  for (std::int64_t group = 0; group < weight.groups; ++group) {
    const Range inputs{group * length, std::min((group + 1) * length, weight.k)};
    float least = 0;  // The range includes 0, so that the zero is itself a code.
    float most = 0;
    for (const float value : values.subspan(inputs.begin, inputs.size())) {
      least = std::min(least, value);
      most = std::max(most, value);
    }
    const double range = symmetric ? 2.0 * std::max(-least, most) : static_cast<double>(most) - least;
    const float scale = rounded_up(range / 15, weight.scale_dtype);
    if (std::isinf(scale)) {
      fail(ErrorKind::invalid_argument, "quantize: weight holds {}, whose scale overflows f16; set scale_dtype to bf16",
           -least > most ? least : most);
    }
    const float divisor = scale == 0 ? 1 : scale;
    const float zero = symmetric ? symmetric_zero : static_cast<float>(nearest_code(-least / divisor));
    weight.scales[row * weight.groups + group] = scale;
    if (!symmetric) weight.zeros[row * weight.groups + group] = zero;
    for (std::int64_t input = inputs.begin; input < inputs.end; ++input) {
      codes[input / codes_per_word] |= nearest_code(values[input] / divisor + zero) << input % codes_per_word * 4;
    }
  }
}

}  // namespace

QuantizedWeight quantize(const ConstTensor& weight, const QuantizeOptions& options) {
  Arguments arguments = host_arguments("quantize");
  require_matrix_sizes("quantize", "weight", weight.sizes);
  const Matrix from = host_floats(arguments, "weight", weight).first;
  require_group_size(arguments, options.group_size);
  const DType scale_dtype = options.scale_dtype.value_or(from.dtype == DType::bf16 ? DType::bf16 : DType::f16);
  if (scale_dtype != DType::f16 && scale_dtype != DType::bf16) {
    arguments.reject(ErrorKind::wrong_type, "scale_dtype is {}, but must be f16 or bf16", name_of(scale_dtype));
  }

  const std::int64_t length = group_length(options.group_size, from.columns);
  WeightData data{.batched = weight.sizes.size() == 3,
                  .batches = from.batches,
                  .n = from.rows,
                  .k = from.columns,
                  .groups = ceil_div(from.columns, length),
                  .scale_dtype = scale_dtype};
  allocate("quantize", data, !options.symmetric);
  for (std::int64_t input = 0; input < data.k; ++input)
    data.group_of[input] = static_cast<std::int32_t>(input / length);
  for_each_band(data, [&](std::int64_t batch, Range outputs) {
    std::vector<float> values(data.k);
    for (std::int64_t n = outputs.begin; n < outputs.end; ++n) {
      for (std::int64_t input = 0; input < data.k; ++input) {
        values[input] = load_element(from.at(batch, n, input), from.dtype);
        if (!std::isfinite(values[input])) {
          arguments.reject("weight{} is {}, but must be finite",
                           shape_text(data.batched ? Dims{batch, n, input} : Dims{n, input}), values[input]);
        }
      }
      quantize_row(values, length, batch * data.n + n, data);
    }
  });
  drop_symmetric_zeros(data);
  return QuantizedWeight(std::make_shared<WeightData>(std::move(data)));
}

}  // namespace tileweft
