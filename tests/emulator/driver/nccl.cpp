// A stand-in for NCCL between emulated GPUs. A transfer holds up its stream until the matching transfer reaches the
// front of another stream.

#include "runtime/driver/nccl.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <tuple>

#include "runtime/fail.hpp"
#include "tests/emulator/driver/node.hpp"
#include "tests/emulator/streams.hpp"

namespace tileweft::detail::driver {
namespace {

struct Offer {
  std::span<std::byte> bytes;
  bool is_taken = false;
};

/// By communicator, sender and receiver. Only the thread whose turn it is to run the GPUs touches it.
std::map<std::tuple<NcclId, int, int>, std::deque<std::shared_ptr<Offer>>> offers;

struct Member {
  int gpu;
  NcclId id;
  int rank;
  std::atomic<bool> is_aborted = false;
};

/// One run of a group of transfers. A graph has a copy made for each replay.
class Group {
 public:
  Group(std::shared_ptr<const Member> member, std::span<const Transfer> transfers)
      : member_(std::move(member)), waiting_(transfers.begin(), transfers.end()) {}

  emulator::Headway operator()() {
    if (member_->is_aborted) {
      for (const auto& offer : made_) offer->bytes = {};
      return emulator::Headway::done;
    }
    const std::size_t moved = std::erase_if(waiting_, [&](const Transfer& transfer) { return try_to_make(transfer); });
    if (waiting_.empty() && std::ranges::all_of(made_, &Offer::is_taken)) return emulator::Headway::done;
    return moved > 0 ? emulator::Headway::some : emulator::Headway::none;
  }

 private:
  bool try_to_make(const Transfer& transfer) {
    const auto& [way, peer, bytes] = transfer;
    if (way == Transfer::Way::send) {
      emulator::touch_from_stream(bytes, emulator::Way::read);
      emulator::usage().nccl_bytes[{member_->rank, peer}] += bytes.size();
      offers[{member_->id, member_->rank, peer}].push_back(made_.emplace_back(std::make_shared<Offer>(bytes)));
      return true;
    }
    auto& from_peer = offers[{member_->id, peer, member_->rank}];
    // Like NCCL's, a receive of the wrong size never ends.
    if (from_peer.empty() || from_peer.front()->bytes.size() != bytes.size()) return false;
    emulator::touch_from_stream(bytes, emulator::Way::write);
    std::ranges::copy(from_peer.front()->bytes, bytes.begin());
    from_peer.front()->is_taken = true;
    from_peer.pop_front();
    return true;
  }

  std::shared_ptr<const Member> member_;
  std::vector<Transfer> waiting_;
  std::vector<std::shared_ptr<Offer>> made_;
};

class EmulatedCommunicator final : public Communicator {
 public:
  EmulatedCommunicator(int gpu, const NcclId& id, int rank) : member_(std::make_shared<Member>(gpu, id, rank)) {}

  void exchange(std::span<const Transfer> transfers, Stream stream) override {
    emulator::enqueue(member_->gpu, stream, emulator::Attempt{Group(member_, transfers)});
  }
  [[nodiscard]] bool has_failed() override { return false; }
  void abort() override { member_->is_aborted = true; }

 private:
  std::shared_ptr<Member> member_;
};

}  // namespace

int nccl_version() { return 21300; }

void* find_in_nccl(const char* name) { fail(ErrorKind::unsupported, "the emulated NCCL has no {}", name); }

NcclId make_nccl_id() {
  static std::atomic<int> last = 0;
  const int number = ++last;
  NcclId id{};
  std::memcpy(id.data(), &number, sizeof number);
  return id;
}

std::unique_ptr<Communicator> open_communicator(int gpu, const NcclId& id, int rank, int /*size*/) {
  return std::make_unique<EmulatedCommunicator>(gpu, id, rank);
}

}  // namespace tileweft::detail::driver
