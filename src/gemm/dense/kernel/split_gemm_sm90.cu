#include "gemm/dense/kernel/kernels.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<SplitK, Tier::sm90, split_forms>(split_name);

}  // namespace
}  // namespace tileweft::detail::dense
