#include "gemm/dense_pattern.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = gemm_table<Dense, dense_forms>();

}  // namespace
}  // namespace tileweft::detail
