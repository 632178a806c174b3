#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <string_view>

#include "quant/formats/weight.hpp"
#include "runtime/args/arguments.hpp"

// What the code that makes weights on the host has in common.

namespace tileweft::detail::quant {

inline Arguments host_arguments(std::string_view operation) { return {operation, Device::cpu(), "the weight"}; }

void require_on_host(const Arguments& arguments, std::string_view name, Device device);

/// Checks a host tensor that is read. It may start at any address, as one in a mapped file does.
Stack host_floats(Arguments& arguments, std::string_view name, const ConstTensor& tensor);
Stack host_words(Arguments& arguments, std::string_view name, const ConstTensor& tensor);

void require_within(std::string_view operation, std::string_view name, Range range, std::int64_t size);

/// Throws unless it is positive, or -1 for the whole row.
void require_group_size(const Arguments& arguments, std::int64_t group_size);
/// The inputs in each group but the last: at least 1, and otherwise at most `k`.
std::int64_t group_length(std::int64_t group_size, std::int64_t k);

/// Gives `codes`, `scales`, `group_of` and perhaps `zeros` the lengths that the weight's sizes call for, full of 0.
void allocate(std::string_view operation, WeightData& weight, bool with_zeros);
/// Empties `zeros` if they are all `symmetric_zero`.
void drop_symmetric_zeros(WeightData& weight);

/// Calls `task(batch, outputs)` for every output of the weight, on all threads. Each range starts at a multiple of 8.
void for_each_band(const WeightData& weight, const std::function<void(std::int64_t, Range)>& task);

inline std::uint32_t load_word(const std::byte* from) {
  std::uint32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  return word;
}

/// The bits of a row's last word that hold codes, when the row has `count`.
constexpr std::uint32_t last_word_mask(std::int64_t count) {
  return count % codes_per_word == 0 ? ~0U : (1U << (count % codes_per_word * 4)) - 1;
}

}  // namespace tileweft::detail::quant
