#include "gemm/dense/kernel/config.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"

namespace tileweft::detail::dense {
namespace {

struct PingPong : Dense<StoreEpilogue<Tier::sm90>> {
  static constexpr std::string_view name = ping_pong_name;
  static constexpr bool ping_pong = true;
};

const KernelTable table = gemm_table<PingPong, ping_pong_forms>();

}  // namespace
}  // namespace tileweft::detail::dense
