#include <exception>
#include <latch>
#include <mutex>
#include <optional>
#include <thread>

#include "comm/bootstrap/roster.hpp"
#include "comm/bootstrap/thread_group.hpp"
#include "comm/state.hpp"
#include "runtime/driver/context.hpp"
#include "runtime/fail.hpp"
#include "tileweft/detail/segment.hpp"
#include "tileweft/world.hpp"

namespace tileweft {

void run_ranks(const std::vector<Device>& devices, const std::function<void(World&)>& body,
               const WorldOptions& options) {
  if (devices.empty() || devices.size() > detail::max_ranks) {
    detail::fail(ErrorKind::invalid_argument, "run_ranks: there are {} devices, but there must be from 1 to {}",
                 devices.size(), detail::max_ranks);
  }
  const int size = static_cast<int>(devices.size());
  // Set-up loads kernels and allocates heaps, which a deadline chosen for calls may not allow for.
  constexpr double least_set_up_seconds = 60;
  detail::comm::ThreadGroup group(size, std::max(detail::comm::timeout_seconds(options), least_set_up_seconds));
  std::mutex mutex;
  std::exception_ptr first_error;
  const auto give_up = [&](int rank) {
    const std::scoped_lock lock(mutex);
    if (!first_error) first_error = std::current_exception();
    group.leave(rank);
  };

  std::latch bodies(size);
  const auto run = [&](int rank) {
    std::optional<World> world;
    // The body may have closed its world or moved it away, and is then responsible for it.
    const auto has_world = [&] { return world && detail::comm::WorldState::exists(*world); };
    const auto attempt = [&](const auto& step) {
      try {
        step();
      } catch (...) {
        give_up(rank);
        if (has_world()) world->abandon();
        world.reset();
      }
    };
    attempt([&] {
      const auto meet = [&](auto mine, auto all) { group.all_gather(rank, mine, all); };
      world.emplace(rank, size, devices[rank], meet, options);
      std::optional<detail::driver::OnGpu> current;
      if (devices[rank].is_cuda()) current.emplace(devices[rank].index);
      body(*world);
      if (has_world()) world->synchronize();
    });
    bodies.count_down();
    if (!has_world()) return;
    // Closing waits for the whole GPU, which must not come between the calls of other ranks that share it.
    if (detail::comm::WorldState::of(*world).shares_context) bodies.wait();
    attempt([&] { world->close(); });
  };

  std::vector<std::jthread> threads;
  threads.reserve(size);
  try {
    for (int rank = 0; rank < size; ++rank) threads.emplace_back(run, rank);
  } catch (...) {
    give_up(static_cast<int>(threads.size()));
  }
  threads.clear();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace tileweft
