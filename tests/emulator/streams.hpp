#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <variant>
#include <vector>

#include "tests/emulator/machine.hpp"
#include "tileweft/launch.hpp"

// Work waits in its stream until the host waits for it. Then the host and the GPUs take turns, each running until it
// can go no further, so that the timing of host threads does not change what a seed does.

namespace tileweft::emulator {

/// The SMs of each GPU: `TILEWEFT_EMULATED_SMS`, or 16.
int sm_count();

enum class Headway : std::uint8_t { none, some, done };

/// Work that depends on another stream's, and is tried again until it is done.
struct Attempt {
  std::function<Headway()> run;
};

/// The emulator's own work, which CUDA would not have. It is no node of a graph, and orders nothing.
struct Chore {
  std::function<void()> run;
};

using Work = std::variant<Grid, std::function<void()>, Attempt, Chore>;

/// Held while the GPUs run. It guards all that they use.
std::recursive_mutex& machine_mutex();

void enqueue(int gpu, Stream stream, Work work);
void wait_for_stream(int gpu, Stream stream);
void wait_for_gpu(int gpu);
/// Runs `action` as the stream's next work, and waits for it.
void run_and_wait(int gpu, Stream stream, const std::function<void()>& action);
/// For work that is not a kernel, while it runs: checks an access to global memory, and looks for races.
void touch_from_stream(std::span<const std::byte> bytes, Way way, Site site = Site::current());

/// Returns what `action` enqueues on `stream`, none of which runs.
std::vector<Work> record(int gpu, Stream stream, const std::function<void()>& action);
/// During `record`, once it has some work: a number for the recording, and the number of its last work.
std::optional<std::pair<std::uint64_t, std::uintptr_t>> last_recorded(int gpu, Stream stream);

}  // namespace tileweft::emulator
