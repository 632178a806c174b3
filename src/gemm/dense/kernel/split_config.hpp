#pragma once

#include "gemm/dense/params.hpp"
#include "kernels/epilogue/cluster_reduce.hpp"

namespace tileweft::detail::dense {

/// A cluster for each cell, which may split K.
template <int Rows>
struct Split : LocalPattern {
  using Params = GemmParams;
  static constexpr std::string_view name = split_name;
  static constexpr int rows = Rows;
  static constexpr bool has_strips = false;
  static constexpr bool halves = false;
  static constexpr bool overlaps = true;

  using Shared = ClusterSink<Rows>::Barriers;
  template <int Columns>
  using Inbox = ClusterSink<Rows>::template Inbox<Columns>;

  struct Sink : ClusterSink<Rows> {
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : ClusterSink<Rows>(params.store, params.loop, shared, warp) {}
  };

  struct Courier : LocalPattern::Courier {
    TILEWEFT_DEVICE static void open(const Params& /*params*/, Shared& shared) {
      for (Mbarrier& received : shared) ptx::init(received, 1);
    }
  };
};

}  // namespace tileweft::detail::dense
