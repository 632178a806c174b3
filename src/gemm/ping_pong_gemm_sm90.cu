#include "gemm/dense_pattern.hpp"

namespace tileweft::detail {
namespace {

struct PingPong : Dense {
  static constexpr std::string_view name = ping_pong_name;
  static constexpr bool ping_pong = true;
};

const KernelTable table = gemm_table<PingPong, ping_pong_forms>();

}  // namespace
}  // namespace tileweft::detail
