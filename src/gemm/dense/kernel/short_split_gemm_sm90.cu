#include "gemm/dense/kernel/split_config.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<Split<Hopper::short_rows>, short_split_forms>();

}  // namespace
}  // namespace tileweft::detail::dense
