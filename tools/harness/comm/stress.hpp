#pragma once

#include <cstdint>

#include "tileweft/world.hpp"
#include "tools/harness/verdict.hpp"

// Every rank calls these alike, and gets the verdict on all ranks' results.

namespace tileweft::harness {

struct StressSpec {
  int calls;
  std::uint64_t seed = 0;
  int largest_log2 = 19;  ///< Of a call's elements. Most are far smaller.
  bool delays = true;     ///< Whether each rank now and then sleeps before a call.
};

/// The heap that either needs.
inline constexpr std::size_t stress_heap_bytes = 16U << 20U;

/// Collectives of every kind, type and shape, each on new data, with nothing but themselves to keep the ranks in step.
Verdict stress_collectives(World& world, const StressSpec& spec);

/// Each strategy that the world can run, back to back, on integers and a ragged shape of up to `most_size` a side.
Verdict stress_schedules(World& world, int most_size, std::uint64_t seed);

}  // namespace tileweft::harness
