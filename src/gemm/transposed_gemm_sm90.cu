#include "gemm/dense_pattern.hpp"
#include "kernels/gemm_loop_sm90.hpp"
#include "kernels/holding_sink.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = gemm_table<Dense<HoldingSink>, transposed_forms>();

}  // namespace
}  // namespace tileweft::detail
