#include <algorithm>

#include "quant/formats/host.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace {

using namespace detail;
using namespace detail::quant;

/// A weight like `whole` but for these sizes, still to be filled.
WeightData blank_part(std::string_view operation, const WeightData& whole, std::int64_t n, std::int64_t k,
                      std::int64_t groups) {
  WeightData part{.batched = whole.batched,
                  .batches = whole.batches,
                  .n = n,
                  .k = k,
                  .groups = groups,
                  .scale_dtype = whole.scale_dtype,
                  .warnings = whole.warnings,
                  .is_e2m1 = whole.is_e2m1};
  allocate(operation, part, !whole.zeros.empty());
  return part;
}

QuantizedWeight finished(WeightData part) {
  drop_symmetric_zeros(part);
  return QuantizedWeight(std::make_shared<WeightData>(std::move(part)));
}

/// Copies some codes of a row of `words`, so that the first of them starts a word.
void copy_codes(const std::uint32_t* from, std::int64_t words, Range codes, std::uint32_t* to) {
  const std::int64_t first = codes.begin / codes_per_word;
  const std::int64_t count = ceil_div(codes.size(), codes_per_word);
  const std::int64_t shift = codes.begin % codes_per_word * 4;
  for (std::int64_t word = 0; word < count; ++word) {
    const std::uint64_t next = first + word + 1 < words ? from[first + word + 1] : 0;
    to[word] = static_cast<std::uint32_t>((next << 32U | from[first + word]) >> shift);
  }
  if (count > 0) to[count - 1] &= last_word_mask(codes.size());
}

/// Copies some outputs to a weight with the same groups, where they start at `first`.
void copy_outputs(const WeightData& from, Range outputs, WeightData& to, std::int64_t first) {
  for (std::int64_t batch = 0; batch < from.batches; ++batch) {
    const auto copy = [&](const auto& source, auto& target, std::int64_t row_length) {
      std::copy_n(source.data() + (batch * from.n + outputs.begin) * row_length, outputs.size() * row_length,
                  target.data() + (batch * to.n + first) * row_length);
    };
    copy(from.codes, to.codes, from.row_words());
    copy(from.scales, to.scales, from.groups);
    if (!from.zeros.empty()) copy(from.zeros, to.zeros, from.groups);
  }
}

/// What keeps two weights from being joined, or nothing.
std::string difference(const QuantizedWeight& first, const QuantizedWeight& second) {
  const WeightData& a = first.data();
  const WeightData& b = second.data();
  if (a.batched != b.batched || a.batches != b.batches || a.k != b.k) {
    return fmt::format("they are {} and {}", shape_text(first.sizes()), shape_text(second.sizes()));
  }
  if (a.is_e2m1 != b.is_e2m1) return "only one of them is in e2m1";
  if (a.scale_dtype != b.scale_dtype) {
    return fmt::format("their scales are {} and {}", name_of(a.scale_dtype), name_of(b.scale_dtype));
  }
  return a.groups == b.groups && a.group_of == b.group_of ? "" : "they put their inputs in different groups";
}

/// Room for the outputs of all these weights, which can be joined.
WeightData blank_join(std::string_view operation, std::span<const QuantizedWeight> weights) {
  std::int64_t n = 0;
  for (std::size_t index = 0; index < weights.size(); ++index) {
    if (const std::string why = difference(weights[0], weights[index]); !why.empty()) {
      fail(ErrorKind::invalid_argument, "{}: weights 0 and {} cannot be joined, since {}", operation, index, why);
    }
    n += weights[index].data().n;
  }
  const auto with_zeros = std::ranges::find_if(weights, [](const auto& each) { return !each.data().zeros.empty(); });
  const WeightData& like = (with_zeros == weights.end() ? weights[0] : *with_zeros).data();
  WeightData joined = blank_part(operation, like, n, like.k, like.groups);
  joined.group_of = like.group_of;
  std::ranges::fill(joined.zeros, symmetric_zero);
  joined.warnings.clear();
  for (const QuantizedWeight& weight : weights)
    joined.warnings.insert(joined.warnings.end(), weight.warnings().begin(), weight.warnings().end());
  return joined;
}

WeightData joined_data(std::string_view operation, std::span<const QuantizedWeight> weights) {
  WeightData joined = blank_join(operation, weights);
  std::int64_t first = 0;
  for (const QuantizedWeight& weight : weights) {
    copy_outputs(weight.data(), {0, weight.data().n}, joined, first);
    first += weight.data().n;
  }
  return joined;
}

}  // namespace

QuantizedWeight QuantizedWeight::shard_columns(Range outputs) const {
  const WeightData& whole = *data_;
  require_within("shard_columns", "outputs", outputs, whole.n);
  WeightData part = blank_part("shard_columns", whole, outputs.size(), whole.k, whole.groups);
  part.group_of = whole.group_of;
  copy_outputs(whole, outputs, part, 0);
  return finished(std::move(part));
}

QuantizedWeight QuantizedWeight::shard_rows(Range inputs) const {
  const WeightData& whole = *data_;
  require_within("shard_rows", "inputs", inputs, whole.k);
  std::vector<std::int32_t> kept(whole.group_of.begin() + inputs.begin, whole.group_of.begin() + inputs.end);
  std::ranges::sort(kept);
  kept.erase(std::ranges::unique(kept).begin(), kept.end());

  WeightData part = blank_part("shard_rows", whole, whole.n, inputs.size(), std::ssize(kept));
  for (std::int64_t input = 0; input < part.k; ++input) {
    const auto group = std::ranges::lower_bound(kept, whole.group_of[inputs.begin + input]);
    part.group_of[input] = static_cast<std::int32_t>(group - kept.begin());
  }
  for_each_band(part, [&](std::int64_t batch, Range band) {
    for (std::int64_t row = batch * part.n + band.begin; row < batch * part.n + band.end; ++row) {
      copy_codes(whole.row_codes(row), whole.row_words(), inputs, part.codes.data() + row * part.row_words());
      for (std::int64_t group = 0; group < part.groups; ++group) {
        part.scales[row * part.groups + group] = whole.scale(row, kept[group]);
        if (!part.zeros.empty()) part.zeros[row * part.groups + group] = whole.zero(row, kept[group]);
      }
    }
  });
  return finished(std::move(part));
}

bool QuantizedWeight::can_join(const QuantizedWeight& other) const { return difference(*this, other).empty(); }

QuantizedWeight join_columns(std::span<const QuantizedWeight> weights) {
  if (weights.empty()) fail(ErrorKind::invalid_argument, "join_columns: there must be one weight or more");
  return finished(joined_data("join_columns", weights));
}

QuantizedWeight stack_weights(std::span<const QuantizedWeight> weights) {
  if (weights.empty()) fail(ErrorKind::invalid_argument, "stack_weights: there must be one weight or more");
  for (const QuantizedWeight& weight : weights) {
    if (weight.sizes().size() != 2 || weight.sizes() != weights[0].sizes()) {
      fail(ErrorKind::invalid_argument, "stack_weights: the weights are {} and {}, but must have one shape, [N, K]",
           shape_text(weights[0].sizes()), shape_text(weight.sizes()));
    }
  }
  // A batch's rows lie as those of the joined weights do.
  WeightData stacked = joined_data("stack_weights", weights);
  stacked.batched = true;
  stacked.batches = std::ssize(weights);
  stacked.n = weights[0].data().n;
  return finished(std::move(stacked));
}

QuantizedWeight interleave_columns(const QuantizedWeight& first, const QuantizedWeight& second) {
  if (first.sizes() != second.sizes()) {
    fail(ErrorKind::invalid_argument, "interleave_columns: the weights are {} and {}, but must have one shape",
         shape_text(first.sizes()), shape_text(second.sizes()));
  }
  WeightData joined = blank_join("interleave_columns", std::array{first, second});
  for (std::int64_t output = 0; output < joined.n; ++output)
    copy_outputs((output % 2 == 0 ? first : second).data(), {output / 2, output / 2 + 1}, joined, output);
  return finished(std::move(joined));
}

std::array<QuantizedWeight, 2> deinterleave_columns(const QuantizedWeight& weight) {
  const WeightData& whole = weight.data();
  if (whole.n % 2 != 0)
    fail(ErrorKind::invalid_argument, "deinterleave_columns: the weight has {} outputs, which must be even", whole.n);
  const auto every_other = [&](std::int64_t first) {
    WeightData part = blank_part("deinterleave_columns", whole, whole.n / 2, whole.k, whole.groups);
    part.group_of = whole.group_of;
    for (std::int64_t output = first; output < whole.n; output += 2)
      copy_outputs(whole, {output, output + 1}, part, output / 2);
    return finished(std::move(part));
  };
  return {every_other(0), every_other(1)};
}

}  // namespace tileweft
