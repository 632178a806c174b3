#include "kernels/gemm_loop_sm90.hpp"
#include "parallel/scatter_pattern.hpp"

namespace tileweft::detail {
namespace {

constexpr std::array forms{TileForm{256}, TileForm{ScatterParams::narrow_columns}};
const KernelTable table = gemm_table<Scatter<Tier::sm90>, forms>();

}  // namespace
}  // namespace tileweft::detail
