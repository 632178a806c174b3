#include "attention/decode_sink.hpp"
#include "attention/decode_table.hpp"

namespace tileweft::detail {
namespace {

const KernelTable table = decode_table<portable_decode_forms, DecodeSink>();

}  // namespace
}  // namespace tileweft::detail
