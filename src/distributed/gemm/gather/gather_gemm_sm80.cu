#include "distributed/gemm/gather/parts.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{fused_tiling(Tier::sm80).columns}};
const KernelTable table = gemm_table<PortableGatherGemm, Tier::sm80, forms>(GatherParams::name);
const KernelTable other_types =
    gemm_table<PortableGatherGemm, Tier::sm80, forms, DType::i8, DType::f32>(GatherParams::name);

}  // namespace
}  // namespace tileweft::detail::distributed
