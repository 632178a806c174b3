#pragma once

#include "gemm/dense/params.hpp"
#include "kernels/epilogue/cluster_reduce.hpp"
#include "kernels/epilogue/stream_k.hpp"
#include "kernels/loader/tma.hpp"
#include "kernels/mainloop/mma_sync.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"
#include "kernels/mainloop/table.hpp"
#include "kernels/mainloop/wgmma.hpp"

// The dense GEMM's kernels. Several files instantiate them, so that they compile in parallel.

namespace tileweft::detail::dense {

/// For large problems: a persistent grid.
template <class Shape>
using Persistent =
    GemmKernel<TmaLoader<Shape>, Wgmma<Shape>, HalvingScheduler<Shape>, DeferredStoreEpilogue<Shape, GemmParams>>;

/// The same for i8 and TF32, whose outputs are mostly too wide to hold back.
template <class Shape>
using Undeferred =
    GemmKernel<TmaLoader<Shape>, Wgmma<Shape>, HalvingScheduler<Shape>, StoreEpilogue<Shape, GemmParams>>;

/// For a short K, where the epilogue takes about as long as the mainloop.
template <class Shape>
using PingPong =
    GemmKernel<TmaLoader<Shape>, Wgmma<Shape, 1>, PingPongScheduler<Shape>, StoreEpilogue<Shape, GemmParams>>;

/// For few tiles: the grid has a cluster for each cluster tile, whose blocks may split K.
template <class Shape>
using SplitK =
    GemmKernel<TmaLoader<Shape>, Wgmma<Shape>, StaticScheduler<Shape>, ClusterReduceEpilogue<Shape, GemmParams>>;

/// For a partial wave, and for a long K: a persistent grid whose clusters share tiles along K.
template <class Shape>
using StreamKGemm =
    GemmKernel<TmaLoader<Shape>, Wgmma<Shape>, StreamKScheduler<Shape>, StreamKEpilogue<Shape, GemmParams>>;

/// For GPUs without `wgmma`.
template <class Shape>
using Portable =
    PortableGemmKernel<AsyncCopyLoader<Shape>, MmaSync<Shape>, StaticScheduler<Shape>,
                       std::conditional_t<Shape::columns == sideways_columns, AnyOrderStoreEpilogue<Shape, GemmParams>,
                                          StoreEpilogue<Shape, GemmParams>>>;

}  // namespace tileweft::detail::dense
