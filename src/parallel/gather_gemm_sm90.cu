#include "parallel/gather_pattern.hpp"

namespace tileweft::detail {
namespace {

constexpr std::array forms{TileForm{256}};
const KernelTable table = gemm_table<Gather, forms>();
const KernelTable other_types = gemm_table<Gather, forms, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail
