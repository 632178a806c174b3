#pragma once

#include <cstdint>

#include "tests/emulator/machine.hpp"

// Decides what runs next, from a seed. It is adversarial: at any time it may starve a stream (and so a rank), a block
// or a warp, let one thread run far ahead, or finish copies only when nothing else can move.

namespace tileweft::emulator {

/// Replaces the seed that TILEWEFT_SEED gave, and forgets all earlier work.
void set_seed(std::uint64_t value);
/// Restarts the random choices from the seed, the work about to begin, and how often the same work has run before.
void restart_for(const std::string& work);
/// A random number below `count`.
int roll(int count);
/// Chooses anew what to starve, with this many streams at work.
void change_tactics(int streams);

/// Makes the grid's next cluster resident.
void start_cluster(Grid& grid);
const std::list<Cluster>& resident_clusters();

/// Runs until a cluster or a grid ends, and returns true, or until all that is left is waiting.
bool run_threads();

/// Says who waits for what, and aborts.
[[noreturn]] void report_deadlock();

}  // namespace tileweft::emulator
