#include "gemm/dense_pattern.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = gemm_table<Dense, transposed_forms>();

}  // namespace
}  // namespace tileweft::detail
