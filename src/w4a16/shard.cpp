#include <algorithm>

#include "w4a16/host.hpp"

namespace tileweft {
namespace {

using namespace detail;

void require_within(std::string_view operation, std::string_view name, Range range, std::int64_t size) {
  if (range.begin < 0 || range.end < range.begin || range.end > size) {
    fail(ErrorKind::invalid_argument, "{}: {} are {} to {}, but must be within 0 to {}", operation, name, range.begin,
         range.end, size);
  }
}

/// A weight like `whole` but for these sizes, still to be filled.
WeightData blank_part(std::string_view operation, const WeightData& whole, std::int64_t n, std::int64_t k,
                      std::int64_t groups) {
  WeightData part{.batched = whole.batched,
                  .batches = whole.batches,
                  .n = n,
                  .k = k,
                  .groups = groups,
                  .scale_dtype = whole.scale_dtype,
                  .warnings = whole.warnings};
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

}  // namespace

QuantizedWeight QuantizedWeight::shard_columns(Range outputs) const {
  const WeightData& whole = *data_;
  require_within("shard_columns", "outputs", outputs, whole.n);
  WeightData part = blank_part("shard_columns", whole, outputs.size(), whole.k, whole.groups);
  part.group_of = whole.group_of;
  for_each_band(part, [&](std::int64_t batch, Range band) {
    const auto copy = [&](const auto& from, auto& to, std::int64_t row_length) {
      std::copy_n(from.data() + (batch * whole.n + outputs.begin + band.begin) * row_length, band.size() * row_length,
                  to.data() + (batch * part.n + band.begin) * row_length);
    };
    copy(whole.codes, part.codes, whole.row_words());
    copy(whole.scales, part.scales, whole.groups);
    if (!whole.zeros.empty()) copy(whole.zeros, part.zeros, whole.groups);
  });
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

}  // namespace tileweft
