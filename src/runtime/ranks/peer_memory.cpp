#include "runtime/ranks/peer_memory.hpp"

#include <algorithm>
#include <bit>
#include <list>
#include <mutex>
#include <utility>

namespace tileweft::detail {
namespace {

struct PeerMappings {
  struct Mapping {
    int gpu;
    std::uintptr_t start;
    std::size_t bytes;
  };

  std::mutex mutex;
  std::list<Mapping> all;
};

PeerMappings& peer_mappings() {
  static auto& mappings = *new PeerMappings;  // Never freed: memory may be dropped as the program exits.
  return mappings;
}

}  // namespace

driver::Memory as_peer_memory(int gpu, driver::Memory mapping, std::size_t bytes) {
  std::byte* const data = mapping.get();
  std::unique_lock lock(peer_mappings().mutex);
  peer_mappings().all.push_front({gpu, std::bit_cast<std::uintptr_t>(data), bytes});
  const auto entry = peer_mappings().all.begin();
  lock.unlock();
  return {data, [entry, mapping = std::move(mapping)](std::byte* /*data*/) {
            const std::scoped_lock erasing(peer_mappings().mutex);
            peer_mappings().all.erase(entry);
          }};
}

bool can_reach(int gpu, const void* pointer) {
  if (driver::is_memory_of(gpu, pointer)) return true;
  const std::scoped_lock lock(peer_mappings().mutex);
  return std::ranges::any_of(peer_mappings().all, [&](const PeerMappings::Mapping& mapping) {
    return mapping.gpu == gpu && std::bit_cast<std::uintptr_t>(pointer) - mapping.start < mapping.bytes;
  });
}

}  // namespace tileweft::detail
