#include "parallel/scatter_pattern.hpp"

namespace tileweft::detail {
namespace {

constexpr std::array both_transposed{TileForm{256, Major::mn, Major::mn}};
const KernelTable table = gemm_table<Scatter, both_transposed>();

constexpr std::array k_major{TileForm{256}};
const KernelTable other_types = gemm_table<Scatter, k_major, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail
