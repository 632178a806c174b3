// A thread's indices and clock, and the warp-wide instructions that order no memory.

#include "tileweft/detail/ptx/thread.hpp"

#include <utility>

#include "tests/emulator/machine.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/compare.hpp"

namespace tileweft::detail::ptx {

int thread_index() { return emulator::running()->index; }
int block_index() { return emulator::running()->block.index; }
int block_count() { return emulator::running()->block.grid.shape.blocks; }
int cluster_index() { return block_index() / emulator::running()->block.grid.shape.cluster_blocks; }
int block_in_cluster() { return emulator::running()->block.in_cluster(); }
int block_threads() { return emulator::running()->block.grid.kernel.threads; }

std::uint32_t shared_address(const void* pointer) {
  const emulator::Block& block = emulator::running()->block;
  const std::uint32_t in_cluster = block.in_cluster();
  return in_cluster << 24U | (emulator::SharedMemory::base_address + block.shared.offset_of(pointer));
}

std::uint64_t nanoseconds() { return emulator::clock_nanoseconds(); }
void rest(std::uint32_t nanoseconds) { emulator::clock_nanoseconds() += nanoseconds; }

void pause(std::uint32_t /*nanoseconds*/, Site site) {
  emulator::at(site);
  emulator::pollers().wait("a signal");
}

int broadcast(int value, int lane, Site site) {
  std::array operand{value, lane % warp_size, 0};
  emulator::warp_wide(site, operand, [](const auto& lanes) {
    for (auto* each : lanes) (*each)[2] = (*lanes[(*each)[1]])[0];
  });
  return operand[2];
}

std::uint32_t largest_of_lanes(std::uint32_t value, Site site) {
  emulator::warp_wide(site, value, [](const auto& lanes) {
    std::uint32_t largest = 0;
    for (const std::uint32_t* each : lanes) largest = std::max(largest, *each);
    for (std::uint32_t* each : lanes) *each = largest;
  });
  return value;
}

std::uint32_t lanes_with(bool value, Site site) {
  std::uint32_t operand = value ? 1 : 0;
  emulator::warp_wide(site, operand, [](const auto& lanes) {
    std::uint32_t bits = 0;
    for (unsigned lane = 0; lane < warp_size; ++lane) bits |= *lanes[lane] << lane;
    for (std::uint32_t* each : lanes) *each = bits;
  });
  return operand;
}

int sum_lanes(int value, Site site) {
  emulator::warp_wide(site, value, [](const auto& lanes) {
    int total = 0;
    for (const int* each : lanes) total += *each;
    for (int* each : lanes) *each = total;
  });
  return value;
}

bool elect_one(Site site) {
  emulator::meet_warp(site, nullptr, {});
  return lane_index() == emulator::running()->warp.elected;
}

void shrink_registers(int count, const Site& site) {
  emulator::meet_warp(site, nullptr, [count](emulator::Warp& warp) {
    emulator::Block& block = emulator::running()->block;
    block.spare_registers += std::exchange(warp.registers, count) - count;
    block.register_waiters.wake();
  });
}

void grow_registers(int count, const Site& site) {
  emulator::meet_warp(site, nullptr, [count](emulator::Warp& warp) {
    emulator::Block& block = emulator::running()->block;
    while (block.spare_registers < count - warp.registers) block.register_waiters.wait("spare registers");
    block.spare_registers -= count - std::exchange(warp.registers, count);
  });
}

}  // namespace tileweft::detail::ptx
