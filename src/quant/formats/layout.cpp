#include "quant/formats/layout.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <string>

#include "quant/formats/host.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::quant {
namespace {

constexpr std::int64_t words_for(std::int64_t count, int bits = 4) { return ceil_div(count * bits, 32); }

/// The end of a message about a shape, which names the other width of code that would explain it.
std::string other_width(const std::function<bool(int)>& fits) {
  for (const int bits : {8, 2, 3}) {
    if (fits(bits)) return fmt::format("; that fits codes of {} bits, and only 4 are supported", bits);
  }
  return "";
}

/// The size of a group, if only one is plausible. Quantisers use multiples of 8, and nearly always powers of two, so
/// 960 inputs in 8 groups may be groups of 120, or of 128 with a short one.
std::optional<std::int64_t> evident_group_length(std::int64_t k, std::int64_t groups) {
  const auto is_power_of_two = [](std::int64_t size) { return std::has_single_bit(static_cast<std::uint64_t>(size)); };
  const bool is_even = k % groups == 0;
  if (groups == 1 || (is_even && is_power_of_two(k / groups))) return k / groups;
  // The least multiple of 8 that leaves the last group short.
  const std::int64_t longer = round_up(k / groups + 1, std::int64_t{8});
  const auto fits = [&](std::int64_t size) { return ceil_div(k, size) == groups; };
  if (is_even) return fits(longer) ? std::nullopt : std::optional(k / groups);
  return is_power_of_two(longer) && fits(longer) && !fits(longer + 8) ? std::optional(longer) : std::nullopt;
}

class LayoutChecker {
 public:
  LayoutChecker(std::string_view operation, const QuantizedTensors& tensors)
      : arguments_(host_arguments(operation)), tensors_(tensors) {}

  WeightLayout check() {
    if (tensors_.format > QuantFormat::e2m1) {
      arguments_.reject("format is the unknown value {}", static_cast<int>(tensors_.format));
    }
    if (tensors_.gptq_zeros > GptqZeros::as_stored) {
      arguments_.reject("gptq_zeros is the unknown value {}", static_cast<int>(tensors_.gptq_zeros));
    }
    if (tensors_.group_size) require_group_size(arguments_, *tensors_.group_size);
    require_matrix_sizes(arguments_.operation(), "qweight", tensors_.qweight.sizes);
    layout_.format = tensors_.format;
    layout_.batched = tensors_.qweight.sizes.size() == 3;
    layout_.codes = by_output(host_words(arguments_, "qweight", tensors_.qweight).first);
    if (tensors_.format == QuantFormat::float_zero) {
      check_pairs();
    } else {
      require_dimensions("scales", tensors_.scales, 2);
      layout_.scales = by_output(host_floats(arguments_, "scales", tensors_.scales).first);
    }
    layout_.n = layout_.scales.rows;
    check_codes();
    if (tensors_.zeros) check_zeros(*tensors_.zeros);
    if (!tensors_.g_idx || !read_g_idx(*tensors_.g_idx)) check_regular_groups();
    return std::move(layout_);
  }

 private:
  [[nodiscard]] Matrix by_output(const Matrix& matrix) const {
    return tensors_.format >= QuantFormat::compressed_tensors ? matrix : matrix.transposed();
  }

  /// The sizes that `tensor` would have if `by_output` made it [rows, columns].
  [[nodiscard]] std::string expected_shape(const ConstTensor& tensor, std::int64_t rows, std::int64_t columns) const {
    const Matrix stored = by_output({.rows = rows, .columns = columns});
    Dims sizes = tensor.sizes;
    sizes[-2] = stored.rows;
    sizes[-1] = stored.columns;
    return shape_text(sizes);
  }

  void require_dimensions(std::string_view name, const ConstTensor& tensor, int count) const {
    const Dims& sizes = tensor.sizes;
    if (sizes.size() == count) return;
    if (!layout_.batched) arguments_.reject("{} is {}, but must have {} dimensions", name, shape_text(sizes), count);
    if (sizes.size() != count + 1 || sizes[0] != layout_.codes.batches) {
      arguments_.reject("{} is {}, but must have {} dimensions, alone or after qweight's batch of {}", name,
                        shape_text(sizes), count, layout_.codes.batches);
    }
  }

  void check_pairs() {
    const ConstTensor& table = tensors_.scales;
    require_dimensions("scales", table, 3);
    if (table.sizes[-1] != 2) {
      arguments_.reject("scales is {}, but must end in 2, a zero and a scale, for float_zero", shape_text(table.sizes));
    }
    if (tensors_.zeros) arguments_.reject("zeros is set, but float_zero keeps its zeros in scales");
    const Stack stack = host_floats(arguments_, "scales", table);
    const Matrix zeros{.data = stack.first.data,
                       .dtype = table.dtype,
                       .batches = stack.layers,
                       .rows = table.sizes[-3],
                       .columns = table.sizes[-2],
                       .batch_stride = stack.layer_stride,
                       .row_stride = table.strides[-3],
                       .column_stride = table.strides[-2]};
    layout_.zeros = zeros;
    layout_.scales = zeros.empty() ? zeros : zeros.placed_at(stack.first.at(0, 0, 1));
  }

  /// K, if an argument other than `qweight` gives it.
  [[nodiscard]] std::optional<std::int64_t> stated_k() const {
    const std::optional<std::int64_t>& k = tensors_.k;
    if (k && (*k < 0 || *k > max_extent)) arguments_.reject("k is {}, but must be from 0 to {}", *k, max_extent);
    if (!tensors_.g_idx) return k;
    const Dims& sizes = tensors_.g_idx->sizes;
    if (sizes.size() != 1) arguments_.reject("g_idx is {}, but must have 1 dimension", shape_text(sizes));
    require_sizes(arguments_.operation(), "g_idx", sizes);
    if (k && *k != sizes[0]) arguments_.reject("g_idx is {}, but k is {}", shape_text(sizes), *k);
    return sizes[0];
  }

  void check_codes() {
    const Matrix& codes = layout_.codes;
    const bool along_n = tensors_.format == QuantFormat::awq;
    const std::int64_t n = layout_.n;
    const std::int64_t k = stated_k().value_or(along_n ? codes.columns : codes.columns * codes_per_word);
    const auto shape = [&](int bits) {
      return along_n ? std::pair(words_for(n, bits), k) : std::pair(n, words_for(k, bits));
    };
    const auto fits = [&](int bits) { return shape(bits) == std::pair(codes.rows, codes.columns); };
    if (!fits(4)) {
      arguments_.reject("qweight is {}, but must be {} for {} inputs and the {} outputs of scales{}",
                        shape_text(tensors_.qweight.sizes),
                        expected_shape(tensors_.qweight, shape(4).first, shape(4).second), k, n, other_width(fits));
    }
    require_sizes(arguments_.operation(), "the weight", {codes.batches, n, k});
    layout_.k = k;
  }

  void check_zeros(const ConstTensor& tensor) {
    if (tensors_.format == QuantFormat::e2m1) arguments_.reject("zeros is set, but e2m1 has none");
    require_dimensions("zeros", tensor, 2);
    const Matrix zeros = by_output(host_words(arguments_, "zeros", tensor).first);
    const auto fits = [&](int bits) {
      return zeros.rows == words_for(layout_.n, bits) && zeros.columns == layout_.groups();
    };
    if (!fits(4)) {
      arguments_.reject("zeros is {}, but must be {} for the {} outputs and {} groups of scales{}",
                        shape_text(tensor.sizes), expected_shape(tensor, words_for(layout_.n), layout_.groups()),
                        layout_.n, layout_.groups(), other_width(fits));
    }
    layout_.zeros = zeros;
  }

  /// Returns whether it is in use: compressed-tensors fills one that is not with -1.
  bool read_g_idx(const ConstTensor& tensor) {
    const Matrix list = host_words(arguments_, "g_idx", tensor).first;
    std::vector<std::int32_t> groups(layout_.k);
    for (std::int64_t input = 0; input < layout_.k; ++input) {
      groups[input] = static_cast<std::int32_t>(load_word(list.at(0, 0, input)));
    }
    if (tensors_.format == QuantFormat::compressed_tensors && std::ranges::count(groups, -1) == layout_.k) return false;
    for (std::int64_t input = 0; input < layout_.k; ++input) {
      if (groups[input] < 0 || groups[input] >= layout_.groups()) {
        arguments_.reject("g_idx[{}] is {}, but must be one of the {} groups of scales, counted from 0", input,
                          groups[input], layout_.groups());
      }
    }
    layout_.g_idx = std::move(groups);
    return true;
  }

  void check_regular_groups() {
    const std::int64_t k = layout_.k;
    const std::int64_t groups = layout_.groups();
    if (k == 0) return;
    if (!tensors_.group_size) {
      if (groups == 0 || groups > k) arguments_.reject("scales has {} groups, but there are {} inputs", groups, k);
      const std::optional<std::int64_t> length = evident_group_length(k, groups);
      if (!length) {
        arguments_.reject(
            "{} inputs in {} groups leave their size in doubt, since the last may be short; set group_size", k, groups);
      }
      layout_.group_length = *length;
      return;
    }
    const std::int64_t size = *tensors_.group_size;
    const auto groups_of = [&](std::int64_t inputs) { return ceil_div(inputs, group_length(size, inputs)); };
    if (groups != groups_of(k)) {
      const bool k_is_from_words = tensors_.format != QuantFormat::awq && !stated_k() && !tensors_.zeros;
      arguments_.reject("scales has {} groups, but {} inputs with a group_size of {} make {}{}", groups, k, size,
                        groups_of(k),
                        other_width([&](int bits) { return k_is_from_words && groups == groups_of(k * 4 / bits); }));
    }
    layout_.group_length = group_length(size, k);
  }

  Arguments arguments_;
  const QuantizedTensors& tensors_;
  WeightLayout layout_;
};

}  // namespace

WeightLayout WeightLayout::narrowed(Range outputs, Range inputs) const {
  WeightLayout part{.format = format, .batched = batched, .n = outputs.size(), .k = inputs.size()};
  for (std::int64_t input = inputs.begin; input < inputs.end; ++input) {
    part.g_idx.push_back(g_idx.empty() ? static_cast<std::int32_t>(input / group_length) : g_idx[input]);
  }
  const Range spanned = part.k == 0 ? Range{} : Range{std::ranges::min(part.g_idx), std::ranges::max(part.g_idx) + 1};
  for (std::int32_t& group : part.g_idx) group -= static_cast<std::int32_t>(spanned.begin);

  const auto words = [](Range range) {
    return Range{range.begin / codes_per_word, ceil_div(range.end, codes_per_word)};
  };
  part.codes = format == QuantFormat::awq ? codes.row_slice(words(outputs)).column_slice(inputs)
                                          : codes.row_slice(outputs).column_slice(words(inputs));
  part.scales = scales.row_slice(outputs).column_slice(spanned);
  if (zeros) {
    part.zeros = zeros->row_slice(format == QuantFormat::float_zero ? outputs : words(outputs)).column_slice(spanned);
  }
  return part;
}

WeightLayout layout_of(std::string_view operation, const QuantizedTensors& tensors) {
  return LayoutChecker(operation, tensors).check();
}

}  // namespace tileweft::detail::quant
