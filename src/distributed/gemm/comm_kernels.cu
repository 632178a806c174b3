#include "distributed/gemm/gather/comm_warp.hpp"
#include "distributed/gemm/scatter/comm_warp.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/annotations.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::distributed {
namespace {

/// The communication kernel. It moves all chunks of a call, before the GEMM, after it, or concurrently with it.
template <class CommWarp, class Protocol>
struct CommBlocks {
  using Params = Protocol;
  struct Shared {};
  static constexpr int threads = CommKernel::warps * warp_size;
  static constexpr int blocks_per_sm = 1;

  TILEWEFT_DEVICE static void run(const Params& protocol, Shared& /*shared*/) {
    const TransferParams& transfer = protocol.transfer;
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    if (transfer.runs_beside) {
      ptx::run_beside_earlier_kernel();
    } else {
      ptx::wait_for_earlier_kernel();
      if (ptx::block_index() == 0 && warp == 0) comm::Signals(transfer.call).announce();
    }
    move_chunks<CommWarp>(protocol, transfer.round_robin_phase(warp), transfer.blocks - ptx::block_count());
    Transfer::close(transfer);
    // The stream's next kernel waits only for this one, which therefore must not end before a concurrent GEMM.
    ptx::wait_for_earlier_kernel();
  }
};

/// The kernel asks for shared memory only to keep two of its blocks from sharing an SM.
template <class CommWarp, class Protocol>
Kernel comm_warps(Tier tier) {
  Kernel kernel = describe<CommBlocks<CommWarp, Protocol>>(CommKernel::name(Protocol::kernel, tier), {tier});
  kernel.shared_bytes = std::min(116 << 10, capabilities_of(tier).shared_bytes);
  return kernel;
}

const KernelTable table{
    comm_warps<GatherCommWarp, GatherProtocol>(Tier::sm80), comm_warps<ScatterCommWarp, ScatterProtocol>(Tier::sm80),
    comm_warps<GatherCommWarp, GatherProtocol>(Tier::sm90), comm_warps<ScatterCommWarp, ScatterProtocol>(Tier::sm90)};

}  // namespace
}  // namespace tileweft::detail::distributed
