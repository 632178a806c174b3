#include "comm/heap/host_meeting.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace tileweft::detail::comm {

bool HostWaiter::has_failed() const { return std::atomic_ref(world.segment(world.rank).host->failure) != 0; }

void HostWaiter::fail(Failure::Cause cause, int culprit) const {
  world.poison({cause, operation, world.rank, culprit, static_cast<std::uint32_t>(call)});
}

bool HostWaiter::until(int peer, const std::function<bool()>& has_come) const {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  for (bool is_gone = false; !has_come(); is_gone = std::atomic_ref(world.host_words(peer).is_gone) != 0) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (is_gone) fail(Failure::Cause::abandoned, peer);
    if (waited.count() > world.timeout_seconds) fail(Failure::Cause::timeout, peer);
    if (has_failed()) return false;
    // Ranks may outnumber cores. Sleeping for a tenth of the wait so far lengthens it by at most a tenth.
    std::this_thread::sleep_for(std::min<std::chrono::duration<double>>(waited / 10, 1ms));
  }
  return true;
}

// Two mailboxes are enough: a rank refills one two meetings later, after all ranks have reached the meeting between.
void meet_on_host(const WorldState& world, std::span<const std::byte> mine, std::span<std::byte> all,
                  Operation operation) {
  world.check();
  HostWords& own = *world.segment(world.rank).host;
  constexpr std::size_t most_bytes = sizeof own.mailboxes[0];
  for (std::size_t first = 0; first == 0 || first < mine.size(); first += most_bytes) {
    const std::span part = mine.subspan(first, std::min(most_bytes, mine.size() - first));
    const std::uint64_t number = std::atomic_ref(own.meetings) + 1;
    std::ranges::copy(part, own.mailboxes.at(number % 2).begin());
    std::atomic_ref(own.meetings) = number;
    for (int peer = 0; peer < world.size; ++peer) {
      HostWords& theirs = world.host_words(peer);
      if (!HostWaiter{world, operation}.until(peer, [&] { return reached(std::atomic_ref(theirs.meetings), number); }))
        world.check();
      std::copy_n(theirs.mailboxes.at(number % 2).begin(), part.size(),
                  all.subspan(peer * mine.size() + first).begin());
    }
  }
}

}  // namespace tileweft::detail::comm
