#include <algorithm>
#include <cmath>
#include <tuple>

#include "quant/formats/gptq_zeros.hpp"
#include "quant/formats/host.hpp"
#include "quant/formats/nibbles.hpp"
#include "runtime/numbers.hpp"

namespace tileweft {
namespace {

using namespace detail;
using namespace detail::quant;

struct Buffers {
  std::vector<std::uint32_t> codes;
  std::vector<std::byte> scales;
  std::vector<std::uint32_t> zeros;
  std::vector<std::int32_t> g_idx;
};

/// A contiguous view of `data`, with the weight's batch before `sizes`.
ConstTensor view(const WeightData& weight, const void* data, DType dtype, std::vector<std::int64_t> sizes) {
  if (weight.batched) sizes.insert(sizes.begin(), weight.batches);
  return {data, dtype, Device::cpu(), Dims(sizes)};
}

QuantizedTensors as_gptq_v2(const WeightData& weight, Buffers& buffers) {
  const std::int64_t words = weight.row_words();
  const std::int64_t zero_words = ceil_div(weight.n, codes_per_word);
  const int scale_bytes = size_of(weight.scale_dtype);
  buffers.scales.resize(weight.scales.size() * scale_bytes);
  buffers.zeros.assign(weight.batches * weight.groups * zero_words, 0);
  for_each_band(weight, [&](std::int64_t batch, Range outputs) {
    // Sixteen rows at a time fill a cache line of the transpose.
    for (std::int64_t first = outputs.begin; first < outputs.end; first += 16) {
      const std::int64_t end = std::min(first + 16, outputs.end);
      for (std::int64_t word = 0; word < words; ++word) {
        std::uint32_t* line = buffers.codes.data() + (batch * words + word) * weight.n;
        for (std::int64_t n = first; n < end; ++n) line[n] = weight.row_codes(batch * weight.n + n)[word];
      }
    }
    for (std::int64_t group = 0; group < weight.groups; ++group) {
      const std::int64_t line = batch * weight.groups + group;
      for (std::int64_t n = outputs.begin; n < outputs.end; ++n) {
        const std::int64_t row = batch * weight.n + n;
        store_element(&buffers.scales[(line * weight.n + n) * scale_bytes], weight.scale_dtype,
                      weight.scale(row, group));
        buffers.zeros[line * zero_words + n / codes_per_word] |= static_cast<std::uint32_t>(weight.zero(row, group))
                                                                 << n % codes_per_word * 4;
      }
    }
  });
  return {.format = QuantFormat::gptq_v2,
          .qweight = view(weight, buffers.codes.data(), DType::i32, {words, weight.n}),
          .scales = view(weight, buffers.scales.data(), weight.scale_dtype, {weight.groups, weight.n}),
          .zeros = view(weight, buffers.zeros.data(), DType::i32, {weight.groups, zero_words})};
}

/// The same values as `-scale * ((15 - q) - (15 - zero))`, in which the codes' mean lies on the other side of the
/// zeros.
WeightData mirrored(WeightData weight) {
  for (std::uint32_t& word : weight.codes) word = ~word;
  for (std::int64_t row = 1; row <= weight.rows(); ++row)
    weight.codes[row * weight.row_words() - 1] &= last_word_mask(weight.k);
  for (float& scale : weight.scales) scale = -scale;
  for (float& zero : weight.zeros) zero = 15 - zero;
  return weight;
}

/// The scales' type holds the zeros exactly: each is a whole number up to 16, or came in a table of that type.
QuantizedTensors as_float_zero(const WeightData& weight, Buffers& buffers) {
  const auto fits = [&](float zero) { return rounded(zero, weight.scale_dtype) == zero; };
  const DType dtype = std::ranges::all_of(weight.zeros, fits) ? weight.scale_dtype : DType::f32;
  const std::size_t bytes = size_of(dtype);
  std::ranges::transform(weight.codes, buffers.codes.begin(), interleaved);
  buffers.scales.resize(2 * weight.scales.size() * bytes);
  for (std::size_t pair = 0; pair < weight.scales.size(); ++pair) {
    store_element(&buffers.scales[2 * pair * bytes], dtype, weight.zeros[pair]);
    store_element(&buffers.scales[(2 * pair + 1) * bytes], dtype, weight.scales[pair]);
  }
  return {.format = QuantFormat::float_zero,
          .qweight = view(weight, buffers.codes.data(), DType::i32, {weight.n, weight.row_words()}),
          .scales = view(weight, buffers.scales.data(), dtype, {weight.n, weight.groups, 2})};
}

QuantizedTensors as_e2m1(const WeightData& weight, Buffers& buffers) {
  const std::size_t bytes = size_of(weight.scale_dtype);
  buffers.codes = weight.codes;
  buffers.scales.resize(weight.scales.size() * bytes);
  for (std::size_t i = 0; i < weight.scales.size(); ++i)
    store_element(&buffers.scales[i * bytes], weight.scale_dtype, weight.scales[i]);
  return {.format = QuantFormat::e2m1,
          .qweight = view(weight, buffers.codes.data(), DType::i32, {weight.n, weight.row_words()}),
          .scales = view(weight, buffers.scales.data(), weight.scale_dtype, {weight.n, weight.groups})};
}

}  // namespace

QuantizedTensors QuantizedWeight::tensors() const {
  const WeightData& weight = *data_;
  const auto buffers = std::make_shared<Buffers>();
  buffers->codes.resize(weight.codes.size());
  buffers->g_idx = weight.group_of;
  const auto is_code = [](float zero) { return zero >= 0 && zero <= 15 && zero == std::floor(zero); };
  const auto as_integers = std::ranges::all_of(weight.zeros, is_code) ? as_gptq_v2 : as_float_zero;
  QuantizedTensors result = (weight.is_e2m1 ? as_e2m1 : as_integers)(weight, *buffers);
  result.g_idx = ConstTensor(buffers->g_idx.data(), DType::i32, Device::cpu(), {weight.k});
  // Nothing marks tensors as version 2, so they must not look like version 1 when they are read again.
  if (result.format == QuantFormat::gptq_v2 && !weight.zeros.empty() && weight.k > 0 &&
      resembles_version_1(layout_of("tensors", result))) {
    std::ignore = as_gptq_v2(mirrored(weight), *buffers);  // The views stay valid, since the sizes are the same.
  }
  result.owner = buffers;
  return result;
}

}  // namespace tileweft
