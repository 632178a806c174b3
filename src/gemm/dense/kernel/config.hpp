#pragma once

#include "gemm/dense/params.hpp"
#include "kernels/epilogue/store.hpp"
#include "kernels/mainloop/config.hpp"

namespace tileweft::detail::dense {

/// The configuration of the persistent dense GEMM. Its kernels are spread over several files, which compile in
/// parallel.
template <class Store>
struct Dense : LocalConfig {
  using Params = GemmParams;
  static constexpr std::string_view name = dense_name;
  static constexpr bool uses_pdl = true;

  struct Shared {};

  struct Epilogue : Store {
    template <class KernelShared>
    TILEWEFT_DEVICE Epilogue(const Params& params, KernelShared& shared, int warp)
        : Store(params.store, shared.strips[warp]) {}
  };
};

}  // namespace tileweft::detail::dense
