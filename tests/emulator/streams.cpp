#include "tests/emulator/streams.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include "runtime/driver/driver.hpp"
#include "tests/emulator/driver/node.hpp"
#include "tests/emulator/races/stream_order.hpp"
#include "tests/emulator/scheduler.hpp"

namespace tileweft::emulator {
namespace {

using namespace std::chrono_literals;
using Key = std::pair<int, Stream>;

struct Enqueued {
  Work work;
  Clock host;  ///< What the host had waited for.
};

struct Queue {
  Key key;
  pid_t user;  ///< Ranks' threads are started in order, so this sorts their streams the same way every time.
  std::list<Enqueued> work = {};
};

std::condition_variable_any turn_ended;
bool turn_taken = false;
std::list<Queue> queues;  ///< Those with work.
thread_local std::map<Key, std::vector<Work>> recordings;
thread_local std::uint64_t recording_count = 0;
bool one_cluster_at_a_time = false;
std::chrono::nanoseconds stalled_for{};

Clock host_clock;
std::map<Key, StreamOrder> orders;
Key running_stream;

StreamOrder& order_of(const Key& key) { return orders.try_emplace(key, orders.size() + 1).first->second; }

bool other_threads_are_asleep() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string status;
    std::getline(std::ifstream(task.path() / "stat"), status);
    const bool runs = status.find(") R ") != std::string::npos || status.find(") D ") != std::string::npos;
    if (runs && task.path().filename() != std::to_string(::gettid())) return false;
  }
  return true;
}

/// Waits until the other host threads are asleep. It looks twice in a row, because a thread may wake another during one
/// scan and then fall asleep.
void let_the_host_settle() {
  const auto deadline = std::chrono::steady_clock::now() + 1s;
  for (int quiet = 0; quiet < 2 && std::chrono::steady_clock::now() < deadline;) {
    quiet = other_threads_are_asleep() ? quiet + 1 : 0;
    if (quiet == 0) std::this_thread::sleep_for(50us);
  }
}

/// The room that one cluster takes, in quarters of an SM.
int footprint(const Grid& grid) { return grid.shape.cluster_blocks * std::max(4 / grid.kernel.blocks_per_sm, 1); }

bool has_room(const Queue& queue, const Grid& grid) {
  // Tests run single-rank operations on the default stream. Their blocks must not wait for one another.
  if (one_cluster_at_a_time && queue.key.second == nullptr && grid.unfinished > 0) return false;
  int taken = footprint(grid);
  int own = 0;
  for (const Cluster& cluster : resident_clusters()) {
    taken += cluster.grid.gpu == grid.gpu ? footprint(cluster.grid) : 0;
    own += &cluster.grid == &grid ? 1 : 0;
  }
  return taken <= 4 * sm_count() &&
         own < detail::driver::resident_clusters(grid.gpu, grid.kernel, grid.shape.cluster_blocks);
}

/// Starts what can start of the stream's first piece of work.
Headway advance(Queue& queue, int place) {
  auto& [work, host] = queue.work.front();
  StreamOrder& order = order_of(running_stream = queue.key);
  order.follow(std::exchange(host, {}));
  if (const Attempt* attempt = std::get_if<Attempt>(&work)) return attempt->run();
  Grid* grid = std::get_if<Grid>(&work);
  if (grid == nullptr) {
    std::holds_alternative<Chore>(work) ? std::get<Chore>(work).run() : std::get<1>(work)();
    return Headway::done;
  }
  const int streams = static_cast<int>(queues.size());
  if (grid->started_blocks == 0 && roll(4 * streams) == 0) change_tactics(streams);
  if (grid->started_blocks == 0) {
    grid->stream = place;
    order.begin(*grid);
    usage().kernels.insert(grid->kernel.name);
  }
  while (grid->started_blocks < grid->shape.blocks && has_room(queue, *grid)) start_cluster(*grid);
  if (grid->started_blocks < grid->shape.blocks || grid->unfinished > 0) return Headway::none;
  order.end(*grid);
  return Headway::done;
}

/// Returns whether any cluster ended.
bool run_to_standstill() {
  for (bool moved = false;; moved = true) {
    bool may_unblock = false;
    for (int place = 0; Queue& queue : queues) {
      for (Headway headway = Headway::done; headway == Headway::done && !queue.work.empty();) {
        headway = advance(queue, place);
        may_unblock |= headway != Headway::none && std::holds_alternative<Attempt>(queue.work.front().work);
        if (headway == Headway::done) queue.work.pop_front();
      }
      ++place;
    }
    if (!run_threads() && !may_unblock) return moved;
  }
}

void begin_afresh() {
  std::string kernels;
  for (const Queue& queue : queues) {
    for (const auto& [work, host] : queue.work) {
      if (const Grid* grid = std::get_if<Grid>(&work))
        kernels += grid->kernel.name + std::to_string(grid->shape.blocks);
    }
  }
  restart_for(kernels);
  change_tactics(static_cast<int>(queues.size()));
  one_cluster_at_a_time = roll(2) == 0;
}

/// An exception would leave the turn taken for ever, so it ends the program.
// NOLINTNEXTLINE(bugprone-exception-escape)
void take_turn() noexcept {
  queues.sort([](const Queue& first, const Queue& second) { return first.user < second.user; });
  if (resident_clusters().empty()) begin_afresh();
  bool moved = run_to_standstill();
  if (!moved && !resident_clusters().empty()) {
    // Only the host or a deadline can help now. Kernels look at both once in 1024 polls.
    constexpr std::chrono::nanoseconds tick = 5ms;
    stalled_for += tick;
    if (pollers().empty() || stalled_for > 5s) report_deadlock();
    std::this_thread::sleep_for(tick);
    clock_nanoseconds() += tick.count();
    for (int poll = 0; poll < 1024 && !moved; ++poll) {
      pollers().wake();
      moved = run_to_standstill();
    }
  }
  if (moved) stalled_for = {};
  // What is left may be an attempt, which only the host can end.
  if (!moved && resident_clusters().empty()) std::this_thread::sleep_for(100us);
  std::erase_if(queues, [](const Queue& queue) { return queue.work.empty(); });
  if (queues.empty()) resume_race_reports();
}

void wait_for(const std::function<bool(const Key&)>& is_awaited) {
  std::unique_lock lock(machine_mutex());
  while (std::ranges::any_of(queues, is_awaited, &Queue::key)) {
    if (std::exchange(turn_taken, true)) {
      turn_ended.wait(lock);
      continue;
    }
    lock.unlock();
    let_the_host_settle();
    lock.lock();
    take_turn();
    turn_taken = false;
    turn_ended.notify_all();
  }
  for (const auto& [key, order] : orders) {
    if (is_awaited(key)) host_clock = host_clock.joined(order.ended());
  }
}

}  // namespace

int sm_count() {
  static const char* const text = std::getenv("TILEWEFT_EMULATED_SMS");  // NOLINT(concurrency-mt-unsafe): none sets it.
  return text == nullptr ? 16 : std::stoi(text);
}

std::recursive_mutex& machine_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

void enqueue(int gpu, Stream stream, Work work) {
  const Key key{gpu, stream};
  if (recordings.contains(key)) return recordings[key].push_back(std::move(work));
  const std::scoped_lock lock(machine_mutex());
  auto queue = std::ranges::find(queues, key, &Queue::key);
  if (queue == queues.end()) queue = queues.insert(queue, {key, ::gettid()});
  queue->work.push_back({std::move(work), host_clock});
}

void wait_for_stream(int gpu, Stream stream) {
  require(recordings.empty(), "the host waits for a stream while it is capturing a graph");
  wait_for([&](const Key& key) { return key == Key{gpu, stream}; });
}

void wait_for_gpu(int gpu) {
  wait_for([&](const Key& key) { return key.first == gpu; });
}

void run_and_wait(int gpu, Stream stream, const std::function<void()>& action) {
  wait_for_stream(gpu, stream);
  const std::scoped_lock lock(machine_mutex());
  StreamOrder& order = order_of(running_stream = {gpu, stream});
  order.follow(host_clock);
  action();
  host_clock = host_clock.joined(order.ended());
}

void touch_from_stream(std::span<const std::byte> bytes, Way way, Site site) {
  if (bytes.empty()) return;
  check_global(running_stream.first, bytes.data(), bytes.size());
  order_of(running_stream).touch(bytes, way, site);
}

std::vector<Work> record(int gpu, Stream stream, const std::function<void()>& action) {
  const auto end = [](auto* all) { all->clear(); };
  const std::unique_ptr<decltype(recordings), decltype(end)> ending(&recordings, end);
  std::vector<Work>& recorded = recordings[{gpu, stream}];
  ++recording_count;
  action();
  return std::move(recorded);
}

std::optional<std::pair<std::uint64_t, std::uintptr_t>> last_recorded(int gpu, Stream stream) {
  const auto found = recordings.find({gpu, stream});
  if (found == recordings.end()) return std::nullopt;
  const std::uintptr_t nodes =
      std::ranges::count_if(found->second, [](const Work& work) { return !std::holds_alternative<Chore>(work); });
  return nodes == 0 ? std::nullopt : std::optional(std::pair(recording_count, nodes));
}

}  // namespace tileweft::emulator
