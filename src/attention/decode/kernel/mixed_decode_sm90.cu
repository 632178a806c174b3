#include "attention/decode/kernel/epilogue.hpp"
#include "attention/decode/kernel/table.hpp"

namespace tileweft::detail::attention {
namespace {

const KernelTable table = decode_table<mixing_forms<decode_forms>, DecodeEpilogue>();

}  // namespace
}  // namespace tileweft::detail::attention
