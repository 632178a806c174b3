#include "gemm/dense/kernel/kernels.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<Persistent, Tier::sm90, dense_forms>(dense_name);

}  // namespace
}  // namespace tileweft::detail::dense
