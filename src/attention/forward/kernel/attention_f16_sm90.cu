#include "attention/forward/kernel/kernel_sm90.hpp"

namespace tileweft::detail::attention {
namespace {

const KernelTable table = attention_table<attention_forms, Half::f16>();

}  // namespace
}  // namespace tileweft::detail::attention
