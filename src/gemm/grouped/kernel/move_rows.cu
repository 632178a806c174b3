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
    int row = (ptx::thread_index() / warp_size - Params::warps) * ptx::block_count() + ptx::block_index();
    move_rows(params, [&] { return row += Params::warps * ptx::block_count(); });
  }
};

const KernelTable table{describe<MoveRows>("move_rows")};

}  // namespace
}  // namespace tileweft::detail::grouped
