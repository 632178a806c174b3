#pragma once

#include <string>
#include <string_view>

#include "tileweft/tensor.hpp"

// How values are spelled in messages.

namespace tileweft {
enum class Strategy : std::uint8_t;
}

namespace tileweft::detail {

enum class Operation : std::uint8_t;

constexpr std::string_view name_of(DType dtype) {
  if (dtype == DType::f16) return "f16";
  if (dtype == DType::i32) return "i32";
  if (dtype == DType::i8) return "i8";
  return dtype == DType::bf16 ? "bf16" : "f32";
}

std::string_view name_of(Operation operation);
std::string_view name_of(Strategy strategy);

std::string name_of(Device device);         ///< cpu, cuda:0
std::string shape_text(const Dims& sizes);  ///< [2, 3]
std::string bytes_text(double bytes);       ///< 1.50 GiB

}  // namespace tileweft::detail
