#include "distributed/gemm/scatter/parts.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array forms{TileForm{256}, TileForm{ScatterParams::narrow_columns}};
const KernelTable table = gemm_table<ScatterGemm, Tier::sm90, forms>(ScatterParams::name);

}  // namespace
}  // namespace tileweft::detail::distributed
