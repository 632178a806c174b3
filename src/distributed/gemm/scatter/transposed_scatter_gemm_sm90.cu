#include "distributed/gemm/scatter/parts.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{256, Major::k, Major::mn}, TileForm{256, Major::mn, Major::k}};
const KernelTable table = gemm_table<ScatterGemm, Tier::sm90, forms>(ScatterParams::name);

}  // namespace
}  // namespace tileweft::detail::distributed
