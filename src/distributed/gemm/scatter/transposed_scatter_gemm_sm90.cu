#include "distributed/gemm/scatter/config.hpp"
#include "kernels/mainloop/kernel_sm90.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{256, Major::k, Major::mn}, TileForm{256, Major::mn, Major::k}};
const KernelTable table = gemm_table<Scatter<Tier::sm90>, forms>();

}  // namespace
}  // namespace tileweft::detail::distributed
