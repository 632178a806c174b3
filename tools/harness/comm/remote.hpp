#pragma once

#include <string>
#include <vector>

#include "tools/harness/comm/remote_step.hpp"
#include "tools/harness/timing.hpp"
#include "tools/harness/verdict.hpp"

namespace tileweft::harness {

enum class RemotePattern : std::uint8_t { load, store, all_load, all_store, atomic_add, atomic_exchange, message };

constexpr bool needs_atomics(RemotePattern pattern) {
  return pattern == RemotePattern::atomic_add || pattern == RemotePattern::atomic_exchange;
}

struct RemoteSpec {
  RemotePattern pattern;
  std::int64_t bytes;  ///< That a rank moves at a time, which is rounded up to whole pairs.
  Addend addend = Addend::f16;
  Repeats repeats = {};

  [[nodiscard]] std::size_t heap_bytes(int ranks) const;
};

struct RemoteTable {
  struct Row {
    std::string label;
    std::vector<double> bytes_per_second;  ///< By rank. Where all work at once, their total follows.
  };

  std::vector<Row> rows;  ///< None if nothing was timed.
  Verdict verdict;
};

/// Every rank calls it alike, and gets the same.
RemoteTable run_remote(World& world, const RemoteSpec& spec);

}  // namespace tileweft::harness
