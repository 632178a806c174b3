#pragma once

#include <cstdint>

#include "tools/harness/array.hpp"

namespace tileweft::harness {

enum class Values : std::uint8_t {
  normal,    ///< Mean 0, deviation 1. For i8 that is 64, and the tails are cut.
  integers,  ///< From -2 to 2, so that fp32 sums are exact.
};

/// A hash of both, good enough to serve as the `index`th number of a random sequence.
std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index);

/// A contiguous host array. Its values depend on the seed and on each element's place alone.
Array random_array(DType dtype, const Dims& sizes, Values values, std::uint64_t seed);

}  // namespace tileweft::harness
