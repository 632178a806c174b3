#include "tests/emulator/machine.hpp"

#include <string_view>

#include "tests/emulator/global_memory.hpp"

namespace tileweft::emulator {

void Meeting::join(int count, const char* what, const std::function<void()>& action) {
  if (++arrived < count) return waiters.wait(what);
  arrived = 0;
  if (action) action();
  waiters.wake();
  yield();
}

void Mbarrier::update(int arrived, int added_bytes) {
  pending -= arrived;
  bytes += added_bytes;
  require(pending >= 0, "{} has more arrivals than it expects in one phase", name);
  if (pending > 0 || bytes != 0) return;
  pending = arrivals;
  parity ^= 1;
  waiters.wake();
}

void Thread::check_access(const void* pointer, std::size_t bytes) const {
  // The emulator never overlaps two kernels of a stream, so this rule stands in for the race that PDL allows.
  require(has_waited_for_earlier_kernel || !block.grid.shape.dependent,
          "global memory is accessed before waiting for the earlier kernel");
  check_global(block.grid.gpu, pointer, bytes);
}

Block::Block(Cluster& cluster, int index)
    : cluster(cluster),
      grid(cluster.grid),
      index(index),
      shared(grid.kernel.shared_bytes),
      warps(grid.kernel.threads / warp_size),
      live_threads(grid.kernel.threads) {
  constexpr int register_file = 65536;
  for (Warp& warp : warps)
    warp.registers = std::min(register_file / grid.kernel.threads / grid.kernel.blocks_per_sm, 255) / 8 * 8;
  for (int thread = 0; thread < grid.kernel.threads; ++thread)
    threads.push_back({*this, warps[thread / warp_size], thread});
}

Mbarrier& Block::mbarrier(std::uint32_t offset) {
  const auto found = mbarriers.find(offset);
  require(found != mbarriers.end(), "block {} has not initialised an mbarrier at byte {}", index, offset);
  return found->second;
}

Block& Cluster::block(int number) {
  require(number >= 0 && number < std::ssize(blocks), "the cluster has no block {}", number);
  require(blocks[number].live_threads > 0, "block {} is accessed after it has exited", blocks[number].index);
  return blocks[number];
}

Thread& at(const Site& site) {
  running()->site = site;
  return *running();
}

void meet_warp(const Site& site, void* operand, const std::function<void(Warp&)>& action) {
  const Thread& thread = at(site);
  Warp& warp = thread.warp;
  if (warp.meeting.arrived == 0) warp.site = site;
  const bool same_file =
      warp.site.file_name() == site.file_name() || std::string_view(warp.site.file_name()) == site.file_name();
  require(same_file && warp.site.line() == site.line(), "the warp has diverged: other lanes are at {}:{}",
          warp.site.file_name(), warp.site.line());
  warp.operands[thread.index % warp_size] = operand;
  warp.meeting.join(warp_size, "the rest of its warp", [&] {
    if (action) action(warp);
  });
}

}  // namespace tileweft::emulator
