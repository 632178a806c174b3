#include "kernels/describe.hpp"
#include "tests/distributed/hold_sms.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::test {
namespace {

using namespace detail;

struct HoldSms {
  using Params = HoldParams;
  struct Shared {};
  static constexpr int threads = warp_size;
  static constexpr int blocks_per_sm = 1;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    if (ptx::thread_index() != 0) return;
    ptx::store_relaxed(params.started[ptx::block_index()], 1);
    while (ptx::load_relaxed(*params.released) == 0) ptx::pause(10'000);
  }
};

Kernel hold_sms(Tier tier) {
  Kernel kernel = describe<HoldSms>("hold_sms_" + std::string(name_of(tier)), {tier});
  kernel.shared_bytes = capabilities_of(tier).shared_bytes;
  return kernel;
}

const KernelTable table{hold_sms(Tier::sm80), hold_sms(Tier::sm90)};

}  // namespace
}  // namespace tileweft::test
