#include "distributed/gemm/gather/parts.hpp"

namespace tileweft::detail::distributed {
namespace {

// The gathered operand is always K-major.
constexpr std::array forms{TileForm{256, Major::k, Major::mn}, TileForm{256, Major::mn, Major::k}};
const KernelTable table = gemm_table<GatherGemm, Tier::sm90, forms>(GatherParams::name);

}  // namespace
}  // namespace tileweft::detail::distributed
