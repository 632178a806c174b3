#include "comm/nccl/transport.hpp"

#include <algorithm>
#include <future>
#include <thread>

#include "runtime/fail.hpp"

namespace tileweft::detail::comm {
namespace {

/// The transfers that all-gather the ranks' arrival words.
std::vector<driver::Transfer> swap_arrivals(const WorldHandle& world) {
  const auto word = [&](int rank) { return std::as_writable_bytes(std::span(world.own.arrivals + rank, 1)); };
  std::vector<driver::Transfer> transfers;
  for (int peer = 0; peer < world.size; ++peer) {
    if (peer == world.rank) continue;
    transfers.push_back({driver::Transfer::Way::send, peer, word(world.rank)});
    transfers.push_back({driver::Transfer::Way::receive, peer, word(peer)});
  }
  return transfers;
}

/// Opens the communicator, and connects each pair of ranks, so that no later call waits for a peer on the host. NCCL
/// sets no deadline on either step, so they run on a detached thread that owns all that it uses.
std::unique_ptr<driver::Communicator> connect(const driver::NcclId& id, WorldHandle world, int gpu, double seconds) {
  std::packaged_task task([=]() mutable {
    const driver::Memory words = driver::allocate(gpu, world.size * sizeof(std::uint64_t));
    const std::shared_ptr stream = driver::create_stream(gpu);
    world.own.arrivals = reinterpret_cast<std::uint64_t*>(words.get());
    std::unique_ptr communicator = driver::open_communicator(gpu, id, world.rank, world.size);
    communicator->exchange(swap_arrivals(world), stream.get());
    driver::synchronize(gpu, stream.get());
    return communicator;
  });
  std::future connected = task.get_future();
  std::thread(std::move(task)).detach();
  if (connected.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready) return connected.get();
  fail(ErrorKind::world_failed,
       "World: rank {} waited {:g} s for NCCL to join the ranks; NCCL_DEBUG=INFO shows how far it came", world.rank,
       seconds);
}

}  // namespace

NcclTransport::NcclTransport(const driver::NcclId& id, const Endpoint& root, std::uint64_t secret,
                             const WorldHandle& world, int gpu, double timeout_seconds) {
  // NCCL takes seconds to start, which a deadline chosen for calls may not allow for.
  const double set_up_seconds = std::max(timeout_seconds, 60.0);
  std::unique_ptr channel = open_broadcast_channel(root, secret, world.rank, world.size, set_up_seconds);
  communicator_ = connect(id, world, gpu, set_up_seconds);
  network_ = std::make_unique<Network>(
      std::move(channel), world.rank, world.size, *world.own.host, timeout_seconds,
      Network::Carrier{[this] { return communicator_->has_failed(); }, [this] { communicator_->abort(); }});
}

void NcclTransport::exchange(const Queue& queue, const Call& call, std::span<const driver::Transfer> transfers) {
  const auto bracket = [&](Bracket::Kind kind) { queue.launch("bracket", {.blocks = 1}, Bracket{call, kind}); };
  bracket(Bracket::Kind::opening);
  try {
    communicator_->exchange(swap_arrivals(call.world), queue.stream);
    bracket(Bracket::Kind::checking);
    communicator_->exchange(transfers, queue.stream);
  } catch (const Error&) {
    // The call is half enqueued, so the ranks are permanently out of step.
    network_->give_up(call.operation);
  }
  bracket(Bracket::Kind::closing);
}

}  // namespace tileweft::detail::comm
