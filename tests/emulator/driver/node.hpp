#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

// The hardware that the emulated driver presents. All of it runs in one process, but each GPU may pose as that of
// another process or machine, and the library then treats the rank on it as such.

namespace tileweft::emulator {

struct Gpu {
  int machine = 0;
  int process = 0;  ///< The process on that machine that drives it.
  /// The GPUs that this process sees, as in CUDA_VISIBLE_DEVICES. If it is empty, all of the machine's. They keep their
  /// numbers here, since all share the library's tables.
  std::set<int> visible_devices = {};
  std::vector<int> gpcs = {};  ///< How its SMs are grouped, if not all in one GPC. No cluster spans two groups.
  bool can_export_memory = true;
};

/// What joins two GPUs of one machine.
enum class Link : std::uint8_t {
  nvlink,
  pcie,  ///< Peer access without atomics.
  no_peer_access,
  fails_to_map,  ///< CUDA reports peer access, but refuses to map memory.
  drops_stores,  ///< The mapping succeeds, but leads nowhere.
};

struct Node {
  std::vector<Gpu> gpus = std::vector<Gpu>(2);
  std::map<std::pair<int, int>, Link> links = {};  ///< From the first GPU to the second. The default is NVLink.

  [[nodiscard]] Link link(int gpu, int peer) const;
};

/// What the driver has been asked to do since the node was installed.
struct Usage {
  std::set<int> contexts;                                 ///< The GPUs on which one was created.
  std::map<std::pair<int, int>, std::size_t> nccl_bytes;  ///< By sending and receiving rank.
  std::set<std::string> kernels;
};

/// Replaces the node for a scope, in which no other thread is using the driver at first.
class ScopedNode {
 public:
  explicit ScopedNode(Node node);
  ScopedNode(const ScopedNode&) = delete;
  ScopedNode& operator=(const ScopedNode&) = delete;
  ~ScopedNode();
};

const Node& node();
/// `machine_mutex` guards it.
Usage& usage();

}  // namespace tileweft::emulator
