#include "gemm/dense_pattern.hpp"
#include "kernels/gemm_loop_sm90.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = gemm_table<Dense<Tier::sm90>, transposed_forms>();

}  // namespace
}  // namespace tileweft::detail
