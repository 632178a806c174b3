#include "parallel/scatter_pattern.hpp"

namespace tileweft::detail {
namespace {

constexpr std::array forms{TileForm{256, Major::k, Major::mn}, TileForm{256, Major::mn, Major::k}};
const KernelTable table = gemm_table<Scatter, forms>();

}  // namespace
}  // namespace tileweft::detail
