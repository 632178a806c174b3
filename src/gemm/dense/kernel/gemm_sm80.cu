#include "gemm/dense/kernel/kernels.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<Portable, Tier::sm80, portable_forms>(dense_name);
const KernelTable other_types =
    gemm_table<Portable, Tier::sm80, portable_other_type_forms, DType::i8, DType::f32>(dense_name);

}  // namespace
}  // namespace tileweft::detail::dense
