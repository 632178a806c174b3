#include "gemm/dense/kernel/config.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<Dense<StoreEpilogue<Tier::sm90>>, other_type_forms, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail::dense
