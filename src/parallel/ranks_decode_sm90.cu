#include "attention/decode_table.hpp"
#include "parallel/decode_sink.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = decode_table<decode_forms, RanksSink>();

}  // namespace
}  // namespace tileweft::detail
