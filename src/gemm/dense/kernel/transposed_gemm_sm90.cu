#include "gemm/dense/kernel/config.hpp"
#include "kernels/epilogue/deferred_store.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"

namespace tileweft::detail::dense {
namespace {

const KernelTable table = gemm_table<Dense<DeferredStoreEpilogue>, transposed_forms>();

}  // namespace
}  // namespace tileweft::detail::dense
