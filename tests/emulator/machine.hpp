#pragma once

#include <boost/context/fiber.hpp>
#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "runtime/driver/kernel_table.hpp"
#include "tests/emulator/shared_memory.hpp"
#include "tileweft/detail/hardware_types.hpp"

// The state of an emulated GPU, and the few primitives from which instructions are made. Every GPU thread is a fiber,
// and only one runs at a time.

namespace tileweft::emulator {

using detail::warp_size;
/// The line of the kernel that called an instruction. Every instruction takes a `Site` as a defaulted last argument.
using Site = std::source_location;

struct Thread;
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

struct Mbarrier {
  std::string name;
  int arrivals = 0;
  int pending = 0;
  int bytes = 0;
  int parity = 0;
  Waiters waiters = {};

  /// Counts arrivals and outstanding bytes, and ends the phase once none of either is left.
  void update(int arrived, int added_bytes);
};

/// A warp's unfinished `wgmma`.
struct TensorCore {
  /// An accumulator that `wgmma` is writing. Its registers hold NaN until the wait.
  struct Sums {
    std::array<float*, warp_size> registers;
    std::vector<float> values;  ///< Column by column.
    int last_batch;
  };

  /// A fragment in registers that `wgmma` is reading.
  struct Operand {
    const detail::Fragment* registers;
    detail::Fragment values;
    int batch;
  };

  std::list<Sums> sums;
  std::vector<Operand> operands;
  Reads reads;
  bool fenced = false;
};

struct Warp {
  Meeting meeting;
  Site site;
  std::array<void*, warp_size> operands{};
  TensorCore tensor_core;
  int registers = 0;
  int acquires = 0;  ///< How many signals its lanes have acquired.
};

struct Thread {
  Block& block;
  Warp& warp;
  int index;
  boost::context::fiber fiber = {};
  Site site = {};
  const char* waits_for = nullptr;
  std::vector<Shadow*> unfenced = {};  ///< What it has written to shared memory since its last proxy fence.
  int fenced_acquires = 0;
  std::optional<int> awaited_phase = {};  ///< The phase of the cluster barrier, between arrival and wait.
  bool has_waited_for_earlier_kernel = false;
  bool loads_constants = false;
  Reads stores = {};
  /// Its copies to shared memory that nothing awaits yet: where each goes, and its bytes.
  using Copies = std::vector<std::pair<std::uint32_t, std::span<const std::byte>>>;
  Copies copies = {};
  std::list<Copies> copy_groups = {};  ///< The committed groups of copies, oldest first.

  /// Reports a fault unless it may touch these bytes of global memory.
  void check_access(const void* pointer, std::size_t bytes) const;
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
};

struct Block {
  Block(Cluster& cluster, int index);

  [[nodiscard]] int in_cluster() const { return index % grid.shape.cluster_blocks; }
  /// The barrier at this offset, which must have been initialised.
  Mbarrier& mbarrier(std::uint32_t offset);

  Cluster& cluster;
  Grid& grid;
  int index;
  SharedMemory shared;
  std::map<std::uint32_t, Mbarrier> mbarriers;
  std::array<Meeting, 16> barriers;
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
  int live_blocks = 0;

  /// Block `number` of this cluster, which must still be running.
  Block& block(int number);
};

/// The running thread, or null on the host and during an asynchronous copy.
Thread* running();
/// The running thread, which is now at `site`.
Thread& at(const Site& site);
/// Lets any other thread run.
void yield();
/// Runs `action` at some later time, before `grid` ends.
void defer(Grid& grid, std::function<void()> action);
/// Threads that poll memory. They run again after the next store to a signal, or when nothing else can.
Waiters& pollers();
/// Time stands still unless the GPUs are only polling, so slow emulation never runs into a deadline.
std::uint64_t& clock_nanoseconds();

/// Prints the fault, the running thread and the seed, and aborts.
[[noreturn]] void report_fault(const std::string& message);

template <class... Values>
void require(bool holds, fmt::format_string<Values...> message, Values&&... values) {
  if (!holds) report_fault(fmt::format(message, std::forward<Values>(values)...));
}

/// Waits for all 32 lanes to reach `site`, then calls `action` once, with pointers to their operands.
void meet_warp(const Site& site, void* operand, const std::function<void(Warp&)>& action);

template <class Operand, class Action>
void warp_wide(const Site& site, Operand& operand, const Action& action) {
  meet_warp(site, &operand, [&](Warp& warp) { action(std::bit_cast<std::array<Operand*, warp_size>>(warp.operands)); });
}

}  // namespace tileweft::emulator
