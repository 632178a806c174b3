#include "attention/kernel_sm90.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = attention_table<Half::f16>();

}  // namespace
}  // namespace tileweft::detail
