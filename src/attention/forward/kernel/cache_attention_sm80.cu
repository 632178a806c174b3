#include "attention/forward/kernel/kernel_sm80.hpp"

namespace tileweft::detail::attention {
namespace {

const KernelTable table = portable_attention_table<portable_attention_forms<true>>();

}  // namespace
}  // namespace tileweft::detail::attention
