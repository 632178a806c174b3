#include "distributed/gemm/scatter/parts.hpp"

namespace tileweft::detail::distributed {
namespace {

constexpr std::array both_transposed{TileForm{256, Major::mn, Major::mn}};
const KernelTable table = gemm_table<ScatterGemm, Tier::sm90, both_transposed>(ScatterParams::name);

constexpr std::array k_major{TileForm{256}};
const KernelTable other_types =
    gemm_table<ScatterGemm, Tier::sm90, k_major, DType::i8, DType::f32>(ScatterParams::name);

}  // namespace
}  // namespace tileweft::detail::distributed
