#include "quant/formats/weight.hpp"

#include "quant/formats/formats.hpp"
#include "quant/formats/gptq_zeros.hpp"
#include "runtime/fail.hpp"

namespace tileweft {
namespace {

using namespace detail;
using namespace detail::quant;

/// Writers fill a row's last word with codes of 0. So K may end inside that word if its last code is 0 in every row,
/// while its first, which is always an input, is not.
bool ends_in_padding(const WeightData& weight) {
  constexpr int beyond_chance = 4;
  if (weight.k == 0) return false;
  std::int64_t used = 0;
  for (std::int64_t row = 0; row < weight.rows(); ++row) {
    if (code_at(weight.row_codes(row), weight.k - 1) != 0) return false;
    used += code_at(weight.row_codes(row), weight.k - codes_per_word) != 0 ? 1 : 0;
  }
  return used >= beyond_chance;
}

WeightData read_tensors(const QuantizedTensors& tensors) {
  constexpr std::string_view operation = "QuantizedWeight";
  const WeightLayout layout = layout_of(operation, tensors);
  WeightData weight =
      read_weight(operation, layout, [&] { return choose_gptq_zeros(operation, layout, tensors.gptq_zeros); });
  if (!tensors.k && !tensors.g_idx && tensors.format != QuantFormat::awq && ends_in_padding(weight)) {
    fail(ErrorKind::invalid_argument,
         "{}: every row of qweight ends in a code of 0, as padding does, so there may be from {} to {} inputs; set "
         "in_features (in C++, k)",
         operation, weight.k - codes_per_word + 1, weight.k);
  }
  return weight;
}

}  // namespace

QuantizedWeight::QuantizedWeight(const QuantizedTensors& tensors)
    : data_(std::make_shared<WeightData>(read_tensors(tensors))) {}

Dims QuantizedWeight::sizes() const {
  return data_->batched ? Dims{data_->batches, data_->n, data_->k} : Dims{data_->n, data_->k};
}

std::int64_t QuantizedWeight::groups() const { return data_->groups; }

DType QuantizedWeight::scale_dtype() const { return data_->scale_dtype; }

const std::vector<std::string>& QuantizedWeight::warnings() const { return data_->warnings; }

}  // namespace tileweft
