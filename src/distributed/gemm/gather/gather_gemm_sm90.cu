#include "distributed/gemm/gather/parts.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{256}};
const KernelTable table = gemm_table<Gather<Tier::sm90>, forms>();
const KernelTable other_types = gemm_table<Gather<Tier::sm90>, forms, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail::distributed
