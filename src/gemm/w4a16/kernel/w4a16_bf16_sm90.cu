#include "gemm/w4a16/kernel/kernel_sm90.hpp"

namespace tileweft::detail::w4a16 {
namespace {

const KernelTable table = w4_table<Half::bf16>(std::make_index_sequence<w4_forms.size()>());

}  // namespace
}  // namespace tileweft::detail::w4a16
