// The library finds its tiers by their 4-bit kernels, of which the sample of planted faults has none.

#include "runtime/driver/kernel_table.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table{Kernel{"w4a16_sm90_absent", nullptr, 0, 0, 0, 0, {Tier::sm90}}};

}  // namespace
}  // namespace tileweft::detail
