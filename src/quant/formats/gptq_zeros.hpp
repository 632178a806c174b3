#pragma once

#include <future>
#include <string_view>

#include "quant/formats/zero_statistics.hpp"

namespace tileweft::detail::quant {

constexpr bool is_gptq(QuantFormat format) { return format == QuantFormat::gptq || format == QuantFormat::gptq_v2; }

/// What is known of a weight besides its own tensors.
struct GptqContext {
  /// Whether anyone named the version. If not, the layout's is only a default.
  bool is_labelled = true;
  bool is_symmetric = false;
  /// Whether its writer is known to need `GptqZeros::borrow` for version 1.
  bool borrows = false;
  /// For a layer of a checkpoint, the evidence of the whole checkpoint, since one tool wrote all of it. Each thread
  /// must wait on a copy of its own.
  std::shared_future<ExcessSample> sample = {};
  std::shared_future<double> borrow_odds = {};
};

/// How to read the zeros of a whole weight: never `automatic`. Throws if that is in doubt, and names `gptq_zeros`.
GptqZeros choose_gptq_zeros(std::string_view operation, const WeightLayout& layout, GptqZeros requested,
                            const GptqContext& context = {});

/// Whether `choose_gptq_zeros` would correct or refuse these tensors of version 2.
bool resembles_version_1(const WeightLayout& layout);

}  // namespace tileweft::detail::quant
