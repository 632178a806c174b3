#include "tools/harness/comm/shared_verdict.hpp"

#include <fmt/format.h>

#include <array>

#include "comm/heap/host_meeting.hpp"

namespace tileweft::harness {

Verdict share_verdict(const World& world, const Verdict& own) {
  struct Summary {
    std::int64_t outputs;
    std::int64_t checked;
    std::int64_t wrong;
    int spacing;
    std::array<char, 256> first_wrong;
  };
  Summary summary{own.outputs, own.checked, own.wrong, own.spacing, {}};
  own.first_wrong.copy(summary.first_wrong.data(), summary.first_wrong.size() - 1);
  Verdict all;
  for (int rank = 0; const Summary& each : gather_on_host(detail::comm::WorldState::of(world), summary))
    all.add({each.outputs, each.checked, each.wrong, each.spacing,
             fmt::format("on rank {}, {}", rank++, each.first_wrong.data())});
  return all;
}

}  // namespace tileweft::harness
