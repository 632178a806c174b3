#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cpu/vectorized.hpp"
#include "quant/formats/host.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace {

using namespace detail;
using namespace detail::quant;

/// The least value of a 16-bit type that is not below `value`.
float rounded_up(double value, DType dtype) {
  const float nearest = rounded(static_cast<float>(value), dtype);
  if (nearest >= value) return nearest;
  return dtype == DType::f16 ? from_f16(to_f16(nearest) + 1) : from_bf16(to_bf16(nearest) + 1);
}

/// Floats from 2^23 up are whole numbers, so the addition does the rounding.
float nearest_code(float value) { return (std::min(std::max(value, 0.0F), 15.0F) + 0x1p23F) - 0x1p23F; }

/// The 16 values that a group's codes stand for.
struct CodeGrid {
  float scale;
  float zero;

  [[nodiscard]] float divisor() const { return scale == 0 ? 1 : scale; }
};

constexpr int candidates = 8;
using Candidates = std::array<CodeGrid, candidates>;

/// Each candidate's range, in 70ths of that between the group's extremes. More candidates lowered a model's perplexity
/// no further, and zeros with a fraction raised it.
constexpr std::array<float, candidates> range_shares{70, 69, 68, 67, 66, 65, 71, 72};

/// How much more the error counts along the weights themselves. Clipping shrinks every group, so unlike the rest of the
/// error, that part adds up over a row. Without this penalty, the search left a model's perplexity as it was.
constexpr float parallel_penalty = 64;

Candidates candidates_for(std::span<const float> values, bool symmetric, DType scale_dtype) {
  float least = 0;  // The range includes 0, so that the zero is itself a code.
  float most = 0;
  for (const float value : values) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
  const double range = symmetric ? 2.0 * std::max(-least, most) : static_cast<double>(most) - least;
  Candidates grids{};
  for (int i = 0; i < candidates; ++i) {
    CodeGrid& grid = grids[i];
    grid.scale = rounded_up(range * range_shares[i] / 70 / 15, scale_dtype);
    // The first starts at the least value, and the others share the middle of the extremes.
    const float zero = i == 0 ? -least / grid.divisor() : 7.5F - (least + most) / 2 / grid.divisor();
    grid.zero = symmetric ? symmetric_zero : nearest_code(zero);
  }
  if (std::isinf(grids[0].scale)) {
    fail(ErrorKind::invalid_argument, "quantize: weight holds {}, whose scale overflows f16; set scale_dtype to bf16",
         -least > most ? least : most);
  }
  return grids;
}

/// The candidate with the least loss. The first wins ties, and wins if the losses are NaN, as for a group of zeros.
CodeGrid best_of(const Candidates& grids, std::span<const float> values) {
  std::array<float, candidates> inverses{};
  std::array<float, candidates> zeros{};
  std::array<float, candidates> losses{};  // In steps, so that they neither overflow nor vanish.
  for (int i = 0; i < candidates; ++i) {
    inverses[i] = 1 / grids[i].divisor();
    zeros[i] = grids[i].zero;
  }
  cpu::rounding_losses(values.data(), static_cast<int>(values.size()), inverses.data(), zeros.data(), parallel_penalty,
                       losses.data());
  const auto loss_of = [&](int i) { return double{grids[i].scale} * grids[i].scale * losses[i]; };
  int best = 0;
  for (int i = 1; i < candidates; ++i) best = loss_of(i) < loss_of(best) ? i : best;
  return grids[best];
}

void quantize_row(std::span<const float> values, std::int64_t length, std::int64_t row, WeightData& weight) {
  const bool symmetric = weight.zeros.empty();
  std::uint32_t* codes = weight.codes.data() + row * weight.row_words();
  for (std::int64_t group = 0; group < weight.groups; ++group) {
    const Range inputs{group * length, std::min((group + 1) * length, weight.k)};
    const std::span own = values.subspan(inputs.begin, inputs.size());
    const CodeGrid grid = best_of(candidates_for(own, symmetric, weight.scale_dtype), own);
    weight.scales[row * weight.groups + group] = grid.scale;
    if (!symmetric) weight.zeros[row * weight.groups + group] = grid.zero;
    for (std::int64_t input = inputs.begin; input < inputs.end; ++input) {
      const auto code = static_cast<std::uint32_t>(nearest_code(values[input] / grid.divisor() + grid.zero));
      codes[input / codes_per_word] |= code << input % codes_per_word * 4;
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
