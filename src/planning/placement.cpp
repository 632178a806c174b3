#include "planning/placement.hpp"

#include <algorithm>

namespace tileweft::detail {

bool has_known_gpcs(const GpuModel& gpu) {
  return gpu.clusters[2] == 66 && gpu.clusters[4] == 30 && gpu.clusters[8] == 15;
}

ClusterPermutation permute_by_gpc(int pairs) {
  // The first four pairs go to no fixed GPC. Then come four rounds over eight GPCs, and four rounds over the seven that
  // still have room. Which GPC comes first in a round depends on the previous launch.
  struct Phase {
    int gpcs;
    int rounds;
  };
  constexpr std::array<Phase, 3> phases{{{4, 1}, {8, 4}, {7, 4}}};
  ClusterPermutation permutation;
  int first = 0;
  for (const auto& [gpcs, rounds] : phases) {
    const int end = std::min(first + gpcs * rounds, pairs);
    for (int gpc = 0; gpc < gpcs; ++gpc) {
      for (int pair = first + gpc; pair < end; pair += gpcs)
        permutation.numbers.at(pair) = static_cast<std::uint8_t>(permutation.count++);
    }
    first = end;
  }
  return permutation;
}

}  // namespace tileweft::detail
