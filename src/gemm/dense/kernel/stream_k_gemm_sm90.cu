#include "gemm/dense/kernel/kernels.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<StreamKGemm, Tier::sm90, stream_k_forms>(stream_k_name);

}  // namespace
}  // namespace tileweft::detail::dense
