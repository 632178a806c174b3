#pragma once

#include <utility>

#include "kernels/describe.hpp"
#include "kernels/tile/shared_tile.hpp"

namespace tileweft::detail {

template <template <class Shape> class Gemm, Tier T, TileForm Form, DType Type>
Kernel describe_gemm(std::string_view name) {
  using Shape = TileShape<T, Type, Form.rows, Form.columns, Form.a, Form.b>;
  return describe<Gemm<Shape>>(kernel_name(name, T, Type, Form), {T});
}

/// Compiles a GEMM kernel for each of `Forms` in two types, and lists it under names that start with `name`.
template <template <class Shape> class Gemm, Tier T, const auto& Forms, DType First = DType::f16,
          DType Second = DType::bf16>
KernelTable gemm_table(std::string_view name) {
  return [&]<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
    return KernelTable{describe_gemm<Gemm, T, Forms[I], First>(name)...,
                       describe_gemm<Gemm, T, Forms[I], Second>(name)...};
  }(std::make_index_sequence<Forms.size()>());
}

}  // namespace tileweft::detail
