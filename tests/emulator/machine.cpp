#include "tests/emulator/machine.hpp"

#include <string_view>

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
  pending = expected;
  parity ^= 1;
  arrivals.add(Clock::Entry{copies, Progress::until(tick())});
  ended = arrivals.clock();
  waiters.wake();
}

Time Groups::wait(int pending) {
  if (std::ssize(commits_) <= pending) return ended_;
  ended_ = *(commits_.end() - pending - 1);
  commits_.erase(commits_.begin(), commits_.end() - pending);
  return ended_;
}

Allocation& Thread::check_access(const void* pointer, std::size_t bytes, Way way) const {
  // The previous kernel may be another library's, whose accesses the race detector never sees.
  const bool may_be_early = runs_beside_earlier_kernel || (loads_constants && way == Way::read);
  require(has_waited_for_earlier_kernel || !block.grid.shape.dependent || may_be_early,
          "global memory is accessed before waiting for the earlier kernel");
  return check_global(block.grid.gpu, pointer, bytes);
}

bool Thread::touch(const void* pointer, std::size_t bytes, Way way, const Place& place, std::optional<Scope> scope) {
  if (is_global(pointer)) {
    Allocation& allocation = check_access(pointer, bytes, way);
    allocation.shadow.touch(allocation.offset_of(pointer), bytes, {view.actor, place, way, Proxy::generic, scope},
                            view);
    view.own.done(Space::global) = now();
    return true;
  }
  if (!block.shared.is_near(pointer)) return false;
  block.shared.touch(block.shared.offset_of(pointer), bytes, {view.actor, place, way}, view);
  view.own.done(Space::shared) = now();
  return true;
}

Block::Block(Cluster& cluster, int index)
    : cluster(cluster),
      grid(cluster.grid),
      index(index),
      actor(grid.stream_actor.block(grid.number, index)),
      shared(grid.kernel.shared_bytes),
      warps(grid.kernel.threads / warp_size),
      live_threads(grid.kernel.threads) {
  constexpr int register_file = 65536;
  for (Warp& warp : warps)
    warp.registers = std::min(register_file / grid.kernel.threads / grid.kernel.blocks_per_sm, 255) / 8 * 8;
  for (int thread = 0; thread < grid.kernel.threads; ++thread) {
    Warp& warp = warps[thread / warp_size];
    threads.push_back({.block = *this, .warp = warp, .index = thread, .view = {actor.thread(thread), grid.start}});
    warp.lanes.at(thread % warp_size) = &threads.back();
  }
}

Mbarrier& Block::mbarrier(std::uint32_t offset, const Thread& user) {
  const auto found = mbarriers.find(offset);
  require(found != mbarriers.end(), "block {} has not initialised an mbarrier at byte {}", index, offset);
  const Access use{user.view.actor, user.site, Way::read};
  if (!is_ordered(found->second.initialisation, use, user.view, Space::shared))
    report_race(found->second.initialisation, use, user.view, Space::shared, offset);
  require(found->second.is_fenced || &user.block == this,
          "another block uses {}, but no fence_barrier_init followed its initialisation", found->second.name);
  return found->second;
}

Block& Cluster::block(int number) {
  require(number >= 0 && number < std::ssize(blocks), "the cluster has no block {}", number);
  require(blocks[number].live_threads > 0, "block {} is accessed after it has exited", blocks[number].index);
  return blocks[number];
}

Thread& at(const Site& site) {
  Thread& thread = *running();
  find_hidden_stores(thread);
  thread.site = site;
  return thread;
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
