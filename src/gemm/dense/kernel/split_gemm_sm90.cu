#include "gemm/dense/kernel/split_config.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<Split<Hopper::rows>, split_forms>();

}  // namespace
}  // namespace tileweft::detail::dense
