#include "gemm/params.hpp"
#include "kernels/cluster_sink.hpp"

namespace tileweft::detail {
namespace {

struct Split : LocalPattern {
  using Params = GemmParams;
  static constexpr std::string_view name = split_name;
  static constexpr bool has_strips = false;
  static constexpr bool halves = false;
  static constexpr bool overlaps = true;

  struct Shared {};

  struct Sink : ClusterSink {
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : ClusterSink(params.store, params.loop, shared.ring, warp) {}
  };

  struct Source : LocalPattern::Source {
    const LoopParams& loop;

    TILEWEFT_DEVICE Source(const Params& params, Shared& shared)
        : LocalPattern::Source(params, shared), loop(params.loop) {}
    TILEWEFT_DEVICE void finish() const { ClusterSink::meet(loop); }
  };

  struct Courier : LocalPattern::Courier {
    TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/, int /*warp*/) {
      ClusterSink::meet(params.loop);
    }
    TILEWEFT_DEVICE static void close(const Params& params) { ClusterSink::meet(params.loop); }
  };
};

const KernelTable table = gemm_table<Split, split_forms>();

}  // namespace
}  // namespace tileweft::detail
