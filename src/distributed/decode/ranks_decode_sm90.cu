#include "attention/decode/kernel/table.hpp"
#include "distributed/decode/epilogue.hpp"

namespace tileweft::detail::distributed {
namespace {

const KernelTable table = attention::decode_table<attention::decode_forms, RanksEpilogue>();

}  // namespace
}  // namespace tileweft::detail::distributed
