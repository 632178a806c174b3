#include "distributed/gemm/gather/parts.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{256}};
const KernelTable table = gemm_table<GatherGemm, Tier::sm90, forms>(GatherParams::name);
const KernelTable other_types = gemm_table<GatherGemm, Tier::sm90, forms, DType::i8, DType::f32>(GatherParams::name);

}  // namespace
}  // namespace tileweft::detail::distributed
