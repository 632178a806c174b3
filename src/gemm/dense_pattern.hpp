#pragma once

#include "gemm/params.hpp"
#include "kernels/gemm_loop_sm90.hpp"
#include "kernels/store_sink.hpp"

namespace tileweft::detail {

/// Its kernels are spread over several files, which compile in parallel.
struct Dense : LocalPattern {
  using Params = GemmParams;
  static constexpr std::string_view name = dense_name;
  static constexpr bool overlaps = true;

  struct Shared {
    Strips strips;
  };

  struct Sink : StoreSink {
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : StoreSink(params.store, shared.pattern.strips[warp]) {}
  };
};

}  // namespace tileweft::detail
