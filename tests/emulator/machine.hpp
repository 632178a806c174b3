#pragma once

#include <boost/context/fiber.hpp>

#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/driver/kernel_table.hpp"
#include "tests/emulator/global_memory.hpp"
#include "tests/emulator/shared_memory.hpp"
#include "tileweft/detail/hardware_types.hpp"

// The state of an emulated GPU, and the few primitives from which instructions are made. Every GPU thread is a fiber,
// and only one runs at a time.

namespace tileweft::emulator {

using detail::warp_size;

struct Thread;
struct Warp;
struct Block;
struct Cluster;

/// Threads that sleep until something changes.
class Waiters {
 public:
  /// `what` ends the sentence "waits for ...", and must outlive the wait.
  void wait(const char* what);
  void wake();
  [[nodiscard]] bool empty() const { return threads_.empty(); }

 private:
  std::vector<Thread*> threads_;
};

/// A barrier for threads.
struct Meeting {
  int arrived = 0;
  Waiters waiters;

  /// The last of `count` threads runs `action` while the others still wait.
  void join(int count, const char* what, const std::function<void()>& action = {});
};

/// A barrier of `bar.sync` and `bar.arrive`.
struct NamedBarrier {
  int arrived = 0;  ///< Threads.
  Arrivals arrivals;
  std::vector<Warp*> sleepers;
  Waiters waiters;
};

struct Mbarrier {
  std::string name;
  int expected = 0;
  int pending = 0;
  Access initialisation;
  Actor copies;            ///< Makes the accesses of the copies that complete here.
  bool is_fenced = false;  ///< Whether `fence_barrier_init` has followed its initialisation.
  int bytes = 0;
  int parity = 0;
  Waiters waiters = {};
  Arrivals arrivals = {};
  Clock ended = {};  ///< What the phases so far have released.

  /// Counts arrivals and outstanding bytes, and ends the phase once none of either is left.
  void update(int arrived, int added_bytes);
};

/// Operations that run in the background, in the groups by which they are waited for.
class Groups {
 public:
  void add() { last_added_ = now(); }
  void commit() { commits_.push_back(tick()); }
  /// Ends all but the newest `pending` groups. Returns the time up to which the operations have ended.
  Time wait(int pending);

  [[nodiscard]] bool idle() const { return last_added_ <= ended_; }

 private:
  std::vector<Time> commits_;
  Time last_added_ = 0;
  Time ended_ = 0;
};

/// A warp's unfinished `wgmma`.
struct TensorCore {
  /// An accumulator that `wgmma` is writing. Its registers hold NaN until the wait.
  struct Sums {
    std::array<float*, warp_size> registers;
    std::vector<float> values;  ///< Column by column.
    Time last_use;
  };

  /// A fragment in registers that `wgmma` is reading.
  struct Operand {
    const detail::Fragment* registers;
    detail::Fragment values;
    Time use;
  };

  std::list<Sums> sums;
  std::vector<Operand> operands;
  Groups batches;
  bool fenced = false;
};

struct Warp {
  Meeting meeting;
  Site site;
  std::array<void*, warp_size> operands{};
  TensorCore tensor_core;
  int registers = 0;
  int elected = 0;  ///< The lane that `elect_one` picks. PTX leaves that open.
  std::array<Thread*, warp_size> lanes{};
  Clock last_exit;  ///< That of the lane which exited last.
};

struct Thread {
  Block& block;
  Warp& warp;
  int index;
  boost::context::fiber fiber = {};
  Site site = {};
  const char* waits_for = nullptr;
  View view = {};
  Fences fences = {};
  std::optional<int> awaited_phase = {};  ///< The phase of the cluster barrier, between arrival and wait.
  int votes = 0;                          ///< Its calls of `all_in_block`.
  bool has_waited_for_earlier_kernel = false;
  bool loads_constants = false;
  bool runs_beside_earlier_kernel = false;

  Groups stores = {};  ///< Its TMA stores.
  /// Those that have not reached global memory.
  struct Landing {
    int stores = 0;
    Waiters waiter;
  };
  std::shared_ptr<Landing> landing = {};

  /// A `cp.async` that nothing has awaited yet.
  struct Copy {
    std::uint32_t to;
    std::span<const std::byte> from;
    View view;
    Site site;
  };
  std::vector<Copy> copies = {};
  std::list<std::vector<Copy>> copy_groups = {};  ///< Those that are committed, oldest first.

  /// Reports a fault unless it may touch these bytes of global memory.
  Allocation& check_access(const void* pointer, std::size_t bytes, Way way) const;  // NOLINT(modernize-use-nodiscard)
  /// Checks and records an access. Returns false if the address is neither global nor shared memory, but a thread's
  /// stack, its parameters, or the emulator's own data.
  bool touch(const void* pointer, std::size_t bytes, Way way, const Place& place,
             std::optional<Scope> scope = std::nullopt);
};

/// One launch.
struct Grid {
  detail::Kernel kernel;
  std::vector<detail::TensorMap> params;  ///< Bytes, at the strictest alignment.
  detail::Grid shape;
  int gpu;
  int stream = 0;  ///< Its place among the streams that have work.
  int started_blocks = 0;
  int ended_blocks = 0;
  int unfinished = 0;  ///< Clusters and copies.
  /// Each is true once any of the grid's threads has done so.
  bool has_waited_for_earlier_kernel = false;
  bool has_let_next_kernel_start = false;

  Actor stream_actor = {};
  int number = 0;     ///< Among the launches of its stream.
  Clock before = {};  ///< All earlier work, as `wait_for_earlier_kernel` acquires it.
  Clock start = {};   ///< What its threads know at first. Under PDL that may be less.
  Clock end = {};     ///< What its threads knew when they exited.
  /// Whether some block lets the next kernel start only after the earlier kernel has ended.
  bool holds_back_next_kernel = false;
};

struct Block {
  Block(Cluster& cluster, int index);

  [[nodiscard]] int in_cluster() const { return index % grid.shape.cluster_blocks; }
  /// The barrier at this offset, whose initialisation must happen before its use by `user`.
  Mbarrier& mbarrier(std::uint32_t offset, const Thread& user);

  Cluster& cluster;
  Grid& grid;
  int index;
  Actor actor;
  SharedMemory shared;
  std::map<std::uint32_t, Mbarrier> mbarriers;
  std::array<NamedBarrier, 16> barriers;
  std::array<int, 2> lost_votes{};  ///< The last even and odd calls of `all_in_block` that were false.
  bool has_waited_for_earlier_kernel = false;
  bool lets_next_kernel_start_first = false;  ///< Whether any thread did that before its wait.
  std::map<Actor, Access> visits;             ///< The last arrival of each thread of another block.
  Arrivals exits;                             ///< What its threads knew when they exited.
  std::vector<Warp> warps;
  std::deque<Thread> threads;
  int live_threads;
  int spare_registers = 0;
  Waiters register_waiters;
};

struct Cluster {
  Grid& grid;
  std::deque<Block> blocks = {};
  Meeting meeting = {};
  int phase = 0;
  Arrivals arrivals = {};
  Clock ended = {};  ///< What the phases of its barrier have released.
  int live_blocks = 0;

  /// Block `number` of this cluster, which must still be running.
  Block& block(int number);
};

/// The running thread, or null on the host and during an asynchronous copy.
Thread* running();
/// The running thread, which is now at `site`.
Thread& at(const Site& site);
/// Records the stores that the compiler's instrumentation did not show. See hooks.cpp.
void find_hidden_stores(Thread& thread);
/// Lets any other thread run.
void yield();
/// Runs `action` at some later time, before `grid` ends.
void defer(Grid& grid, std::function<void()> action);
/// Threads that poll memory. They run again after the next store to a signal, or when nothing else can.
Waiters& pollers();
/// Time stands still unless the GPUs are only polling, so slow emulation never runs into a deadline.
std::uint64_t& clock_nanoseconds();

/// Waits for all 32 lanes to reach `site`, then calls `action` once, with pointers to their operands. This
/// orders no memory.
void meet_warp(const Site& site, void* operand, const std::function<void(Warp&)>& action);

template <class Operand, class Action>
void warp_wide(const Site& site, Operand& operand, const Action& action) {
  meet_warp(site, &operand, [&](Warp& warp) { action(std::bit_cast<std::array<Operand*, warp_size>>(warp.operands)); });
}

}  // namespace tileweft::emulator
