#include "gemm/dense/kernel/kernels.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<Undeferred, Tier::sm90, other_type_forms, DType::i8, DType::f32>(dense_name);

}  // namespace
}  // namespace tileweft::detail::dense
