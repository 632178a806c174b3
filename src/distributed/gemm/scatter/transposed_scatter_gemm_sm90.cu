#include "distributed/gemm/scatter/parts.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{256, Major::k, Major::mn}, TileForm{256, Major::mn, Major::k}};
const KernelTable table = gemm_table<Scatter<Tier::sm90>, forms>();

}  // namespace
}  // namespace tileweft::detail::distributed
