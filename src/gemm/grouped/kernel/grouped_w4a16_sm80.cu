#include "gemm/grouped/kernel/w4_kernel.hpp"

namespace tileweft::detail::grouped {
namespace {

const KernelTable in_f16 = grouped_w4_table<portable_w4_forms, Half::f16>();
const KernelTable in_bf16 = grouped_w4_table<portable_w4_forms, Half::bf16>();

}  // namespace
}  // namespace tileweft::detail::grouped
