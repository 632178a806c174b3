#include "comm/nccl/transport.hpp"

#include <algorithm>
#include <future>
#include <optional>
#include <thread>

#include "comm/state.hpp"
#include "runtime/fail.hpp"
#include "runtime/ranks/deferred_free.hpp"

namespace tileweft::detail::comm {
namespace {

/// The transfers that swap headers with the ranks of all other domains.
std::vector<driver::Transfer> swap_headers(const WorldState& world, std::byte* headers) {
  const auto header = [&](int rank) { return std::span(headers + rank * sizeof(CallHeader), sizeof(CallHeader)); };
  std::vector<driver::Transfer> transfers;
  for (int peer = 0; peer < world.size; ++peer) {
    if (peer / world.domain_size == world.own_domain()) continue;
    transfers.push_back({driver::Transfer::Way::send, peer, header(world.rank)});
    transfers.push_back({driver::Transfer::Way::receive, peer, header(peer)});
  }
  return transfers;
}

/// Runs `step` on a detached thread, since NCCL sets no deadline. Returns nothing if it takes too long.
template <class Step>
auto within(double seconds, Step step) {
  std::packaged_task task(std::move(step));
  std::future result = task.get_future();
  std::thread(std::move(task)).detach();
  const bool is_ready = result.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
  return is_ready ? std::optional(result.get()) : std::nullopt;
}

/// Opens the communicator, and connects the pairs of ranks by the transfers `swap` of `words`, so that no later call
/// waits for a peer on the host.
std::shared_ptr<driver::Communicator> connect(const driver::NcclId& id, const WorldState& world,
                                              const std::vector<driver::Transfer>& swap, const driver::Memory& words,
                                              double seconds) {
  const int gpu = world.device.index;
  const std::optional opened = within(seconds, [id, gpu, rank = world.rank, size = world.size] {
    return std::shared_ptr(driver::open_communicator(gpu, id, rank, size));
  });
  if (opened) {
    const auto swap_once = [communicator = *opened, swap, words, gpu] {
      const std::shared_ptr stream = driver::create_stream(gpu);
      communicator->exchange(swap, stream.get());
      driver::synchronize(gpu, stream.get());
      return true;
    };
    if (within(seconds, swap_once)) return *opened;
    (*opened)->abort();  // Freeing the world's memory would wait for NCCL's kernel.
  }
  fail(ErrorKind::world_failed, "NCCL did not {} in {:g} s; NCCL_DEBUG=INFO shows how far it came",
       opened ? "carry a first message" : "join the ranks", seconds);
}

}  // namespace

NcclTransport::NcclTransport(const driver::NcclId& id, const Endpoint& root, std::uint64_t secret,
                             const WorldState& world)
    : ranks_(world.size),
      words_(with_deferred_free(driver::allocate_zeroed(world.device.index, (ranks_ + 1) * sizeof(CallHeader)))),
      swap_(swap_headers(world, words_.get())) {
  // NCCL takes seconds to start, which a deadline chosen for calls may not allow for.
  const double set_up_seconds = std::max(world.timeout_seconds, 60.0);
  std::unique_ptr channel = open_broadcast_channel(root, secret, world.rank, ranks_, set_up_seconds);
  communicator_ = connect(id, world, swap_, words_, set_up_seconds);
  // A late rank holds up its whole domain, and only the kernels there can tell which it is. So their deadline is first.
  const double seconds = world.timeout_seconds + (world.domain_size > 1 ? 2 : 0);
  network_ = std::make_unique<Network>(
      std::move(channel), world.rank, ranks_, *world.segment(world.rank).host, seconds,
      Network::Carrier{[this] { return communicator_->has_failed(); }, [this] { communicator_->abort(); }});
}

void NcclTransport::exchange(const Queue& queue, const Call& call, std::span<const driver::Transfer> transfers) {
  auto* const headers = reinterpret_cast<CallHeader*>(words_.get());
  const auto bracket = [&](Bracket::Kind kind) {
    queue.launch("bracket", {.blocks = 1}, Bracket{call, kind, ranks_, headers, &headers[ranks_].arrival});
  };
  bracket(Bracket::Kind::opening);
  try {
    communicator_->exchange(swap_, queue.stream);
    bracket(Bracket::Kind::checking);
    communicator_->exchange(transfers, queue.stream);
  } catch (const Error&) {
    // The call is half enqueued, so the ranks are permanently out of step.
    network_->give_up(call.operation);
  }
  bracket(Bracket::Kind::closing);
}

}  // namespace tileweft::detail::comm
