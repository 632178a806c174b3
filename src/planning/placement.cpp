#include "planning/placement.hpp"

#include <algorithm>

namespace tileweft::detail {

bool has_known_groups(const GpuModel& gpu) {
  return gpu.clusters[2] == 66 && gpu.clusters[4] == 30 && gpu.clusters[8] == 15;
}

Deal deal_by_group(int pairs) {
  // The first four pairs go to no fixed GPC. Then come four rounds over eight GPCs, and four rounds over the seven that
  // still have room. Which GPC comes first in a round depends on the previous launch.
  struct Phase {
    int groups;
    int rounds;
  };
  constexpr std::array<Phase, 3> phases{{{4, 1}, {8, 4}, {7, 4}}};
  Deal deal;
  int first = 0;
  for (const auto& [groups, rounds] : phases) {
    const int end = std::min(first + groups * rounds, pairs);
    for (int group = 0; group < groups; ++group) {
      for (int pair = first + group; pair < end; pair += groups)
        deal.numbers.at(pair) = static_cast<std::uint8_t>(deal.count++);
    }
    first = end;
  }
  return deal;
}

}  // namespace tileweft::detail
