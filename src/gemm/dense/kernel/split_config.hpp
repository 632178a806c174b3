#pragma once

#include "gemm/dense/params.hpp"
#include "kernels/epilogue/cluster_reduce.hpp"

namespace tileweft::detail::dense {

/// The configuration of the split-K GEMM. It is not persistent: the grid has a cluster for each cluster tile.
template <int Rows>
struct Split : LocalConfig {
  using Params = GemmParams;
  static constexpr std::string_view name = split_name;
  static constexpr int rows = Rows;
  static constexpr bool has_strips = false;
  static constexpr bool halves = false;
  static constexpr bool uses_pdl = true;

  using Shared = ClusterReduceEpilogue<Rows>::Barriers;
  template <int Columns>
  using Inbox = ClusterReduceEpilogue<Rows>::template Inbox<Columns>;

  struct Epilogue : ClusterReduceEpilogue<Rows> {
    template <class KernelShared>
    TILEWEFT_DEVICE Epilogue(const Params& params, KernelShared& shared, int warp)
        : ClusterReduceEpilogue<Rows>(params.store, params.mainloop, shared, warp) {}
  };

  struct CommWarp : LocalConfig::CommWarp {
    TILEWEFT_DEVICE static void open(const Params& /*params*/, Shared& shared) {
      for (Mbarrier& received : shared) ptx::init(received, 1);
    }
  };
};

}  // namespace tileweft::detail::dense
