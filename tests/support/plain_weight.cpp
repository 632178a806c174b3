#include "tests/support/plain_weight.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <list>
#include <numeric>

#include "runtime/arithmetic.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::test {
namespace {

using detail::ceil_div;
using Index = std::vector<std::int64_t>;
using Blocks = std::list<std::vector<std::byte>>;

/// A tensor of any rank whose elements have the bits that `bits_at` gives.
ConstTensor lay_out(Blocks& blocks, DType dtype, const Index& sizes, Dice* dice,
                    const std::function<std::uint32_t(const Index&)>& bits_at) {
  Index strides(sizes.size());
  const bool reversed = dice != nullptr && dice->flip();
  std::int64_t reach = 1;
  for (std::size_t place = 0; place < sizes.size(); ++place) {
    const std::size_t dim = reversed ? place : sizes.size() - 1 - place;
    strides[dim] = reach;
    reach *= sizes[dim] + (dice != nullptr ? dice->between(0, 1) : 0);
  }
  const int offset = dice != nullptr ? dice->between(0, 3) : 0;
  std::byte* data = blocks.emplace_back(offset + reach * size_of(dtype), std::byte{0xFF}).data() + offset;
  Index index(sizes.size());
  const std::int64_t count = std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
  for (std::int64_t element = 0; element < count; ++element) {
    const std::uint32_t bits = bits_at(index);
    const std::int64_t place = std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
    std::memcpy(data + place * size_of(dtype), &bits, size_of(dtype));
    for (auto dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
      index[dim] = (index[dim] + 1) % sizes[dim];
      if (index[dim] != 0) break;
    }
  }
  return {data, dtype, Device::cpu(), Dims(sizes), Dims(strides)};
}

std::uint32_t bits_of(float value, DType dtype) {
  std::uint32_t bits = 0;
  detail::store_element(reinterpret_cast<std::byte*>(&bits), dtype, value);
  return bits;
}

/// Word `word` of a line of `count` codes, after which come codes of `padding`.
std::uint32_t pack(std::int64_t word, std::int64_t count, bool interleave, std::uint32_t padding,
                   const std::function<int(std::int64_t)>& code) {
  constexpr std::array order{0, 2, 4, 6, 1, 3, 5, 7};
  std::uint32_t bits = 0;
  for (int nibble = 0; nibble < 8; ++nibble) {
    const std::int64_t index = word * 8 + (interleave ? order[nibble] : nibble);
    bits |= (index < count ? code(index) : padding) << 4 * nibble;
  }
  return bits;
}

}  // namespace

PlainWeight::PlainWeight(const Spec& spec, Dice& dice) : spec(spec), groups(ceil_div(spec.k, spec.group_size)) {
  const std::int64_t batches = spec.batches.value_or(1);
  for (std::int64_t index = 0; index < batches * spec.n * spec.k; ++index) codes.push_back(dice.between(0, 15));
  for (std::int64_t index = 0; index < (spec.shared ? 1 : batches) * spec.n * groups; ++index) {
    scales.push_back(detail::rounded(static_cast<float>(dice.between(-999, 999)) / 777, spec.scale_dtype));
    const auto zero = static_cast<float>(spec.fractional ? dice.between(-20, 80) / 4.0 : dice.between(0, 15));
    zeros.push_back(spec.symmetric ? 8 : zero);
  }
  for (int input = 0; input < spec.k; ++input) {
    group_of.push_back(static_cast<int>(input / spec.group_size));
    if (spec.act_order) std::swap(group_of.back(), group_of[dice.between(0, input)]);
  }
}

PlainWeight PlainWeight::trained(const Spec& spec, Dice& dice, double mean) {
  PlainWeight weight(spec, dice);
  for (float& scale : weight.scales) scale = static_cast<float>(dice.between(48, 80)) / 64;
  for (float& zero : weight.zeros) zero = static_cast<float>(spec.symmetric ? 8 : dice.between(6, 9));
  for (std::int64_t index = 0; index < std::ssize(weight.codes); ++index) {
    const std::int64_t cell = index / spec.k * weight.groups + weight.group_of[index % spec.k];
    const double code = weight.zeros[cell] + mean / weight.scales[cell] + dice.between(-500, 500) / 100.0;
    weight.codes[index] = std::clamp(static_cast<int>(std::lround(code)), 0, 15);
  }
  return weight;
}

PlainWeight PlainWeight::random(QuantFormat format, Dice& dice) {
  const auto size = [&] { return dice.between(0, 15) == 0 ? 0 : dice.size(dice.pick({40, 300})); };
  return {{.n = size(),
           .k = size(),
           .group_size = dice.pick({1, 5, 32, 128, 1000}),
           .batches = dice.pick<std::optional<std::int64_t>>({std::nullopt, std::nullopt, 0, 1, 3}),
           .shared = dice.flip(),
           .symmetric = dice.between(0, 3) == 0,
           .fractional = format == QuantFormat::float_zero && dice.flip(),
           .act_order = dice.flip(),
           .scale_dtype = dice.pick({DType::f16, DType::bf16, DType::f32})},
          dice};
}

QuantizedTensors PlainWeight::as(QuantFormat format, Dice* dice) const {
  const auto blocks = std::make_shared<Blocks>();
  const bool awq = format == QuantFormat::awq;
  const bool pairs = format == QuantFormat::float_zero;
  const bool outputs_first = pairs || format == QuantFormat::compressed_tensors;
  const int n_dim = outputs_first ? 0 : 1;
  const std::uint32_t padding = dice != nullptr ? dice->between(0, 15) : 0;
  // `bits_at` is given the batch, the place along N, the other place, and the half of a pair.
  const auto matrix = [&](DType dtype, bool is_table, std::int64_t along_n, std::int64_t other, const auto& bits_at) {
    Index sizes = outputs_first ? Index{along_n, other} : Index{other, along_n};
    const int first = static_cast<int>(spec.batches && !(is_table && spec.shared));
    if (first == 1) sizes.insert(sizes.begin(), spec.batches.value_or(1));
    if (pairs && is_table) sizes.push_back(2);
    return lay_out(*blocks, dtype, sizes, dice, [&](const Index& at) {
      return bits_at(first * at[0], at[first + n_dim], at[first + 1 - n_dim], at.back());
    });
  };
  const auto code = [&](auto batch, auto n, auto k) { return codes[(batch * spec.n + n) * spec.k + k]; };
  const auto cell = [&](auto batch, auto n, auto group) { return (batch * spec.n + n) * groups + group; };

  QuantizedTensors tensors{.format = format,
                           .group_size = spec.group_size,
                           .k = spec.k,
                           .gptq_zeros = format == QuantFormat::gptq ? GptqZeros::borrow : GptqZeros::as_stored,
                           .owner = blocks};
  if (awq) {
    tensors.qweight = matrix(DType::i32, false, ceil_div(spec.n, 8), spec.k, [&](auto batch, auto word, auto k, auto) {
      return pack(word, spec.n, true, padding, [&](auto n) { return code(batch, n, k); });
    });
  } else {
    tensors.qweight = matrix(DType::i32, false, spec.n, ceil_div(spec.k, 8), [&](auto batch, auto n, auto word, auto) {
      return pack(word, spec.k, pairs, padding, [&](auto k) { return code(batch, n, k); });
    });
  }
  tensors.scales = matrix(spec.scale_dtype, true, spec.n, groups, [&](auto batch, auto n, auto group, auto half) {
    return bits_of((pairs && half == 0 ? zeros : scales)[cell(batch, n, group)], spec.scale_dtype);
  });
  if (!pairs && (!spec.symmetric || dice == nullptr || dice->flip())) {
    tensors.zeros = matrix(DType::i32, true, ceil_div(spec.n, 8), groups, [&](auto batch, auto word, auto group, auto) {
      const auto zero = [&](auto n) { return static_cast<int>(zeros[cell(batch, n, group)]); };
      return pack(word, spec.n, awq, padding, zero) - (format == QuantFormat::gptq ? 0x11111111U : 0);
    });
  }
  if (spec.act_order) {
    tensors.g_idx = lay_out(*blocks, DType::i32, {spec.k}, dice, [&](const Index& at) { return group_of[at[0]]; });
    tensors.k = std::nullopt;
  }
  return tensors;
}

std::vector<float> PlainWeight::values(Range outputs, Range inputs) const {
  std::vector<float> result;
  for (std::int64_t batch = 0; batch < spec.batches.value_or(1); ++batch) {
    for (std::int64_t n = outputs.begin; n < outputs.end; ++n) {
      for (std::int64_t k = inputs.begin; k < inputs.end; ++k) {
        const std::int64_t cell = ((spec.shared ? 0 : batch) * spec.n + n) * groups + group_of[k];
        result.push_back(scales[cell] * (static_cast<float>(codes[(batch * spec.n + n) * spec.k + k]) - zeros[cell]));
      }
    }
  }
  return result;
}

Range random_range(std::int64_t size, Dice& dice) {
  const int begin = dice.between(0, static_cast<int>(size));
  return {begin, dice.between(begin, static_cast<int>(size))};
}

std::vector<float> values_of(const QuantizedWeight& weight) {
  const Dims sizes = weight.sizes();
  std::vector<float> values(std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies()), NAN);
  dequantize(weight, {values.data(), DType::f32, Device::cpu(), sizes});
  return values;
}

}  // namespace tileweft::test
