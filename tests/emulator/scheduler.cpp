#include "tests/emulator/scheduler.hpp"

#include <boost/context/protected_fixedsize_stack.hpp>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <utility>

namespace tileweft::emulator {
namespace {

namespace context = boost::context;

struct Tactics {
  enum class Victim : std::uint8_t { none, stream, block, warp };

  Victim victim = Victim::none;
  int number = 0;
  bool late_copies = false;
  bool run_ahead = false;  ///< Mostly run the thread that was ready last.

  [[nodiscard]] bool starves(const Thread& thread) const {
    if (victim == Victim::stream) return thread.block.grid.stream == number;
    if (victim == Victim::block) return thread.block.index == number % thread.block.grid.shape.blocks;
    return victim == Victim::warp && thread.index / warp_size == number % std::ssize(thread.block.warps);
  }
};

struct Deferred {
  Grid* grid;
  std::function<void()> action;
};

/// Stacks with a guard page, kept for reuse.
struct StackPool {
  static inline std::vector<context::stack_context> spare;

  static context::stack_context allocate() {
    if (spare.empty()) return context::protected_fixedsize_stack(256 << 10).allocate();
    const context::stack_context stack = spare.back();
    spare.pop_back();
    return stack;
  }
  static void deallocate(context::stack_context stack) { spare.push_back(stack); }
};

std::mt19937_64 engine;  // NOLINT(bugprone-random-generator-seed): `restart_for` comes before any use.
Tactics tactics;
std::list<Cluster> clusters;
std::vector<Thread*> ready;
std::vector<Thread*> starved;
std::vector<Deferred> deferred;
thread_local Thread* current = nullptr;  ///< Other host threads may run instrumented code too.
context::fiber scheduler;

std::uint64_t seed = [] {
  const char* text = std::getenv("TILEWEFT_SEED");  // NOLINT(concurrency-mt-unsafe): there is one thread so far.
  return text == nullptr ? 0 : std::stoull(text);
}();
std::map<std::string, int> repeats;

void make_ready(Thread& thread) {
  thread.waits_for = nullptr;
  (tactics.starves(thread) ? starved : ready).push_back(&thread);
}

void suspend() {
  find_hidden_stores(*current);
  scheduler = std::move(scheduler).resume();
}

template <class Item>
Item take_any(std::vector<Item>& items) {
  if (!tactics.run_ahead || roll(64) == 0) std::swap(items[roll(static_cast<int>(items.size()))], items.back());
  Item item = std::move(items.back());
  items.pop_back();
  return item;
}

/// Hands what an exiting thread knows to the work that follows its kernel.
void pass_on(const Thread& thread) {
  Grid& grid = thread.block.grid;
  if (std::exchange(thread.warp.last_exit, thread.view.clock) == thread.view.clock) return;
  // The stream's entry keeps those of the kernel's own warps out of the clock.
  grid.end = grid.end.with({{grid.stream_actor, Progress::until(now(), true)}}).joined(thread.view.clock);
}

void end_block(Block& block) {
  require(!block.shared.is_being_loaded(), "the block exits while a copy is still writing to its shared memory");
  const View exit{block.threads.front().view.actor, block.exits.clock()};
  for (const auto& [actor, visit] : block.visits) {
    require(is_ordered(visit, visit, exit, Space::shared), "the block may exit before {} arrives on its mbarrier",
            actor.text());
  }
  Grid& grid = block.grid;
  --block.cluster.live_blocks;
  grid.has_waited_for_earlier_kernel |= block.has_waited_for_earlier_kernel;
  grid.holds_back_next_kernel |= block.has_waited_for_earlier_kernel && !block.lets_next_kernel_start_first;
  // Otherwise the next kernel's wait would not prove that this kernel's predecessor has ended.
  require(++grid.ended_blocks < grid.shape.blocks || grid.has_waited_for_earlier_kernel ||
              !(grid.has_let_next_kernel_start || grid.shape.dependent),
          "the kernel uses PDL, but ends without waiting for the earlier one");
}

context::fiber thread_main(context::fiber&& caller) {
  scheduler = std::move(caller);
  Thread& thread = *current;
  Block& block = thread.block;
  using Entry = void (*)(const void* params, void* shared);
  reinterpret_cast<Entry>(const_cast<void*>(block.grid.kernel.entry))(block.grid.params.data(), block.shared.data());
  find_hidden_stores(thread);
  pass_on(thread);
  require(thread.stores.idle(), "the thread exits while a TMA store may still be reading shared memory");
  require(thread.warp.tensor_core.sums.empty(), "the thread exits with a wgmma in flight");
  block.has_waited_for_earlier_kernel |= thread.has_waited_for_earlier_kernel;
  if (block.cluster.blocks.size() > 1) block.exits.add(thread.view.clock);
  if (--block.live_threads == 0) end_block(block);
  return std::move(scheduler);
}

std::string name_of(const Block& block) {
  return fmt::format("{} on stream {}, block {}", block.grid.kernel.name, block.grid.stream_actor.stream_number(),
                     block.index);
}

}  // namespace

void set_seed(std::uint64_t value) {
  seed = value;
  repeats.clear();
}

void restart_for(const std::string& work) {
  engine.seed(std::hash<std::string>()(fmt::format("{} {} {}", seed, work, repeats[work]++)));
}

int roll(int count) { return static_cast<int>((engine() >> 32U) * count >> 32U); }

void change_tactics(int streams) {
  tactics = {.victim = static_cast<Tactics::Victim>(roll(4)), .late_copies = roll(2) == 0, .run_ahead = roll(2) == 0};
  tactics.number = roll(tactics.victim == Tactics::Victim::stream ? streams : 1024);
}

Thread* running() { return current; }

void yield() {
  make_ready(*current);
  suspend();
}

void Waiters::wait(const char* what) {
  current->waits_for = what;
  threads_.push_back(current);
  suspend();
}

void Waiters::wake() {
  for (Thread* thread : threads_) make_ready(*thread);
  threads_.clear();
}

void defer(Grid& grid, std::function<void()> action) {
  ++grid.unfinished;
  deferred.push_back({&grid, std::move(action)});
}

Waiters& pollers() {
  static Waiters waiters;
  return waiters;
}

std::uint64_t& clock_nanoseconds() {
  static std::uint64_t time = 0;
  return time;
}

void start_cluster(Grid& grid) {
  Cluster& cluster = clusters.emplace_back(Cluster{.grid = grid});
  ++grid.unfinished;
  for (; cluster.live_blocks < grid.shape.cluster_blocks; ++cluster.live_blocks) {
    Block& block = cluster.blocks.emplace_back(cluster, grid.started_blocks++);
    for (Warp& warp : block.warps) warp.elected = roll(warp_size);
    for (Thread& thread : block.threads) {
      thread.fiber = context::fiber(std::allocator_arg, StackPool(), thread_main);
      make_ready(thread);
    }
  }
}

const std::list<Cluster>& resident_clusters() { return clusters; }

bool run_threads() {
  while (!ready.empty() || !starved.empty() || !deferred.empty()) {
    if (!deferred.empty() && (ready.empty() || (!tactics.late_copies && roll(32) == 0))) {
      const Deferred copy = take_any(deferred);
      copy.action();
      if (--copy.grid->unfinished == 0) return true;
      continue;
    }
    current = take_any(ready.empty() ? starved : ready);
    current->fiber = std::move(current->fiber).resume();
    const Cluster& cluster = std::exchange(current, nullptr)->block.cluster;
    if (cluster.live_blocks > 0) continue;
    --cluster.grid.unfinished;
    clusters.remove_if([](const Cluster& each) { return each.live_blocks == 0; });
    return true;
  }
  return false;
}

void report_fault(const std::string& message) {
  fmt::print(stderr, "emulator: {}\n", message);
  if (current != nullptr) {
    fmt::print(stderr, "  in {}, thread {}, at or after {}:{}\n", name_of(current->block), current->index,
               current->site.file_name(), current->site.line());
  }
  fmt::print(stderr, "  to replay, run the same tests with TILEWEFT_SEED={}\n", seed);
  std::abort();
}

void report_deadlock() {
  std::string text = "deadlock";
  for (const Cluster& cluster : clusters) {
    for (const Block& block : cluster.blocks) {
      std::map<std::string, std::vector<int>> waits;
      for (const Thread& thread : block.threads) {
        if (thread.waits_for == nullptr) continue;
        waits[fmt::format("{} at {}:{}", thread.waits_for, thread.site.file_name(), thread.site.line())].push_back(
            thread.index);
      }
      for (const auto& [what, threads] : waits) {
        text += fmt::format("\n  {}: {} threads from {} wait for {}", name_of(block), threads.size(), threads[0], what);
      }
    }
  }
  report_fault(text);
}

}  // namespace tileweft::emulator
