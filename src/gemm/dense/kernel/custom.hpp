#pragma once

#include "gemm/dense/custom.hpp"
#include "kernels/describe.hpp"
#include "kernels/epilogue/store.hpp"
#include "kernels/loader/tma.hpp"
#include "kernels/mainloop/mma_sync.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"
#include "kernels/mainloop/wgmma.hpp"

// The kernels of `custom_gemm`, which are compiled into a user's program.

namespace tileweft::detail::dense {

/// The last step of the epilogue: the activation, and then the user's function on each element within the output.
template <class Function>
struct ForEachElement {
  Activate activate;
  Function function;
  int rows;
  int columns;
  bool transposed;

  TILEWEFT_DEVICE void operator()(auto& values, const auto& place_of) const {
    activate(values);
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto [column, row, batch] = place_of(i);
      if (row < rows && column < columns)
        values[i] = function(values[i], batch, transposed ? column : row, transposed ? row : column);
    }
  }
};

template <class Function>
struct CustomParams {
  MainloopParams mainloop;
  StoreParams store;
  ForEachElement<Function> function;
};

/// The user's file is compiled for architectures of the user's choice. For one that cannot run `Gemm`, this is a kernel
/// of one thread, which the driver refuses to load.
template <class Gemm, bool CanRun>
struct CompiledIf : Gemm {
  static constexpr int threads = CanRun ? Gemm::threads : 1;

  TILEWEFT_DEVICE static void run(const Gemm::Params& params, Gemm::Shared& shared) {
    if constexpr (CanRun) Gemm::run(params, shared);
  }
};

// A deferred store would leave too few registers for the user's function. The kernels are named types, because a
// kernel's name must be the same for every architecture.
template <class Params, DType Type, class Shape = TileShape<Tier::sm90, Type, Hopper::rows, custom_columns(Tier::sm90)>>
struct CustomGemm
    : CompiledIf<GemmKernel<TmaLoader<Shape>, Wgmma<Shape>, HalvingScheduler<Shape>, StoreEpilogue<Shape, Params>>,
                 ptx::may_use_wgmma> {};

template <class Params, DType Type, class Shape = TileShape<Tier::sm80, Type, Hopper::rows, custom_columns(Tier::sm80)>>
struct PortableCustomGemm : CompiledIf<PortableGemmKernel<AsyncCopyLoader<Shape>, MmaSync<Shape>,
                                                          StaticScheduler<Shape>, StoreEpilogue<Shape, Params>>,
                                       ptx::may_use_async_copy> {};

template <class Params, DType Type>
Kernel custom_kernel(Tier tier) {
  return capabilities_of(tier).has_wgmma ? describe<CustomGemm<Params, Type>>("custom_gemm", {tier})
                                         : describe<PortableCustomGemm<Params, Type>>("custom_gemm", {tier});
}

template <class Function>
void launch_with(const CustomCall& call, const Function& function) {
  using Params = CustomParams<Function>;
  const Matrix& d = call.params.store.output.matrix;
  const Params params{
      call.params.mainloop,
      call.params.store,
      {call.params.function, function, static_cast<int>(d.rows), static_cast<int>(d.columns), call.transposed}};
  Kernel kernel = call.type == DType::f16 ? custom_kernel<Params, DType::f16>(call.tier)
                                          : custom_kernel<Params, DType::bf16>(call.tier);
  kernel.entry = ptx::handle_of(kernel.entry);
  kernel.is_handle = true;
  call.launch(kernel, &params);
}

}  // namespace tileweft::detail::dense
