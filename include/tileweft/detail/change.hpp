#pragma once

#include <cstdint>

namespace tileweft::detail {

enum class Scope : std::uint8_t { block, gpu, system };

/// The read-modify-write operation of an atomic.
enum class Change : std::uint8_t {
  add,
  add_f16,
  add_bf16,
  add_f32,
  exchange,
  compare_and_swap,
  bit_and,
  bit_or,
  bit_xor,
  min,
  max,
  signed_min,
  signed_max,
};

}  // namespace tileweft::detail
