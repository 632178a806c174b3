#include "attention/decode_kernel.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = decode_table<DecodeSink>();

}  // namespace
}  // namespace tileweft::detail
