#include "distributed/gemm/scatter/parts.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{fused_tiling(Tier::sm80).columns}};
const KernelTable table = gemm_table<PortableScatterGemm, Tier::sm80, forms>(ScatterParams::name);
const KernelTable other_types =
    gemm_table<PortableScatterGemm, Tier::sm80, forms, DType::i8, DType::f32>(ScatterParams::name);

}  // namespace
}  // namespace tileweft::detail::distributed
