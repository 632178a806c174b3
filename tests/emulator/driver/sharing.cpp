// The part of the emulated driver that only worlds need.

#include "runtime/driver/sharing.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <map>

#include "runtime/driver/context.hpp"
#include "runtime/fail.hpp"
#include "tests/emulator/driver/node.hpp"
#include "tests/emulator/streams.hpp"

namespace tileweft::detail::driver {
namespace {

/// Shareable memory, by the inode of an empty file that stands for it. Its creator maps it once, which ends `unmapped`.
struct Export {
  Memory unmapped;
  std::weak_ptr<std::byte> memory;
};
std::map<ino_t, Export> exports;

ino_t inode_of(const Descriptor& file) {
  struct stat status{};
  ::fstat(file.get(), &status);
  return status.st_ino;
}

}  // namespace

GpuName gpu_name(int gpu) { return {static_cast<std::uint8_t>(gpu + 1)}; }

std::optional<PeerLink> link_to(int gpu, const GpuName& peer) {
  const int other = peer[0] - 1;
  const std::set<int>& visible = emulator::node().gpus.at(gpu).visible_devices;
  if (!visible.empty() && !visible.contains(other)) return std::nullopt;
  const emulator::Link link = emulator::node().link(gpu, other);
  return PeerLink{link != emulator::Link::no_peer_access, link == emulator::Link::nvlink};
}

Host host_of(int gpu, const Host& here) {
  const emulator::Gpu& posed = emulator::node().gpus.at(gpu);
  return {here.machine + posed.machine, here.process + (std::uint64_t{1} * posed.machine << 32U) + posed.process};
}

void synchronize_gpu(int gpu) {
  const OnGpu on(gpu);
  emulator::wait_for_gpu(gpu);
}

Descriptor create_shareable(int gpu, std::size_t bytes) {
  const OnGpu on(gpu);
  if (!emulator::node().gpus.at(gpu).can_export_memory)
    fail(ErrorKind::driver, "CUDA could not export memory: operation not supported");
  Descriptor file(::memfd_create("emulated", MFD_CLOEXEC));
  const Memory memory = emulator::allocate_global(gpu, bytes);
  const std::scoped_lock lock(emulator::machine_mutex());
  exports[inode_of(file)] = {memory, memory};
  return file;
}

Memory map_shareable(int gpu, const Descriptor& memory, std::size_t bytes) {
  const OnGpu on(gpu);
  const std::scoped_lock lock(emulator::machine_mutex());
  Export& exported = exports.at(inode_of(memory));
  Memory mapped = exported.memory.lock();
  emulator::Allocation& allocation = *emulator::find_allocation(mapped.get());
  const emulator::Link link = emulator::node().link(gpu, allocation.owner);
  if (link == emulator::Link::no_peer_access || link == emulator::Link::fails_to_map)
    fail(ErrorKind::driver, "CUDA could not get peer access to a rank's memory: invalid argument");
  if (link == emulator::Link::drops_stores) mapped = emulator::allocate_global(gpu, bytes);
  if (allocation.owner == gpu) exported.unmapped = nullptr;
  allocation.users |= 1ULL << gpu;
  return {mapped.get(), releasing_on(gpu, [gpu, mapped](void* /*data*/) { emulator::wait_for_gpu(gpu); })};
}

/// It lies outside the emulator's memory, so a kernel's accesses to it are not checked.
Memory pin(int gpu, const Memory& host, std::size_t /*bytes*/) {
  return {host.get(), releasing_on(gpu, [gpu, host](void* /*data*/) { emulator::wait_for_gpu(gpu); })};
}

}  // namespace tileweft::detail::driver
