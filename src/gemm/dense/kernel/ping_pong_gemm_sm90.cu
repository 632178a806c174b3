#include "gemm/dense/kernel/kernels.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<PingPong, Tier::sm90, ping_pong_forms>(ping_pong_name);

}  // namespace
}  // namespace tileweft::detail::dense
