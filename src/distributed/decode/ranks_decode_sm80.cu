#include "attention/decode/kernel/table.hpp"
#include "distributed/decode/epilogue.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = decode_table<portable_decode_forms, RanksSink>();

}  // namespace
}  // namespace tileweft::detail
