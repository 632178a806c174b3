#include "distributed/gemm/gather/parts.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{fused_tiling(Tier::sm80).columns}};
const KernelTable table = portable_gemm_table<Gather<Tier::sm80>, forms>();
const KernelTable other_types = portable_gemm_table<Gather<Tier::sm80>, forms, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail::distributed
