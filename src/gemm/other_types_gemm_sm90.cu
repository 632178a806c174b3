#include "gemm/dense_pattern.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = gemm_table<Dense, other_type_forms, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail
