#include "parallel/scatter_pattern.hpp"

namespace tileweft::detail {
namespace {

constexpr std::array forms{TileForm{256}, TileForm{ScatterParams::narrow_columns}};
const KernelTable table = gemm_table<Scatter, forms>();

}  // namespace
}  // namespace tileweft::detail
