// The node, and the contexts on its GPUs.

#include "tests/emulator/driver/node.hpp"

#include <array>

#include "runtime/driver/context.hpp"
#include "runtime/fail.hpp"
#include "tests/emulator/streams.hpp"

struct CUctx_st {};

namespace tileweft::emulator {
namespace {

Node& installed_node() {
  static auto& node = *new Node;  // Never freed: memory may be dropped as the program exits.
  return node;
}

std::array<CUctx_st, 64> contexts;
thread_local CUctx_st* context_of_thread = nullptr;

}  // namespace

Link Node::link(int gpu, int peer) const {
  if (gpus.at(gpu).machine != gpus.at(peer).machine) return Link::no_peer_access;
  const auto found = links.find({gpu, peer});
  return found == links.end() ? Link::nvlink : found->second;
}

ScopedNode::ScopedNode(Node node) {
  installed_node() = std::move(node);
  usage() = {};
}

ScopedNode::~ScopedNode() { installed_node() = {}; }

const Node& node() { return installed_node(); }

Usage& usage() {
  static auto& usage = *new Usage;
  return usage;
}

}  // namespace tileweft::emulator

namespace tileweft::detail::driver {

Context current_context() { return emulator::context_of_thread; }
void make_current(Context context) noexcept { emulator::context_of_thread = context; }
int current_gpu() { return static_cast<int>(current_context() - emulator::contexts.data()); }

Context primary_context(int gpu) {
  if (gpu >= std::ssize(emulator::node().gpus)) fail(ErrorKind::driver, "the emulated node has no GPU {}", gpu);
  const std::scoped_lock lock(emulator::machine_mutex());
  emulator::usage().contexts.insert(gpu);
  return &emulator::contexts.at(gpu);
}

}  // namespace tileweft::detail::driver
