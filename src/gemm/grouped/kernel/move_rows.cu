#include "gemm/grouped/kernel/mover.hpp"
#include "kernels/describe.hpp"

namespace tileweft::detail::grouped {
namespace {

struct MoveRows {
  using Params = MoveParams;
  struct Shared {};
  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = 2;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    move_rows<Params::warps>(params, ptx::block_count());
  }
};

const KernelTable table{describe<MoveRows>("move_rows")};

}  // namespace
}  // namespace tileweft::detail::grouped
