#include "comm/bootstrap/domain.hpp"

#include <algorithm>
#include <functional>

#include "comm/bootstrap/meeting.hpp"
#include "comm/signature.hpp"
#include "copy/copy.hpp"

namespace tileweft::detail::comm {
namespace {

/// Whether each domain's ranks are threads on one device, which can use each other's pointers.
bool domains_need_no_mapping(std::span<const Member> members, int domain_size) {
  return std::ranges::all_of(members, [&](const Member& member) {
    const Member& first = members[member.rank / domain_size * domain_size];
    return share_process(first, member) && member.gpu == first.gpu;
  });
}

/// One attempt. It maps nothing but segments. Turning peer access on for a whole GPU would make each of the program's
/// own allocations and frees wait for the other GPUs.
class DomainSetUp {
 public:
  DomainSetUp(WorldState& state, const Rounds& rounds)
      : state_(state),
        rounds_(rounds),
        spec_{state.device, state.domain_size, state.heap.bytes(), state.link},
        first_(state.first_of_domain()) {
    state.memory.assign(state.size, nullptr);
  }

  void share_pointers() const {
    std::shared_ptr<SegmentMemory> own;
    const std::vector<std::uint64_t> ids = rounds_.take([&] {
      own = SegmentMemory::create(spec_);
      return own->id();
    });
    rounds_.take([&] {
      for (int rank = first_; rank < first_ + spec_.ranks; ++rank) {
        state_.memory[rank] = SegmentMemory::find(ids[rank]);
        if (!state_.memory[rank]) fail(ErrorKind::world_failed, "World: rank {} has left", rank);
      }
      return open_segments();
    });
  }

  [[nodiscard]] bool share_descriptors(std::uint64_t token) const {
    std::vector<Descriptor> own;
    const auto create = [&] { own = SegmentMemory::create_shareable(spec_); };
    if (!on_all_ranks([&] { return try_for(state_.rank, create); })) return false;
    std::unique_ptr<LocalChannel> channel;
    const bool is_mapped = on_all_ranks([&] {
      channel = open_local_channel(signature_of(token, {first_, spec_.ranks}), state_.rank - first_, spec_.ranks,
                                   state_.timeout_seconds);
      return map_all(channel->all_gather({}, own));
    });
    if (!is_mapped || !stores_arrive()) return false;
    rounds_.take([&] { return open_segments(); });
    std::vector<HostWords*> words(state_.segments.size());
    std::ranges::transform(state_.segments, words.begin(), &Segment::host);
    state_.watcher = std::make_unique<Watcher>(std::move(channel), state_.rank - first_, words, state_.timeout_seconds);
    return true;
  }

 private:
  template <class Step>
  [[nodiscard]] bool on_all_ranks(const Step& step) const {
    return std::ranges::count(rounds_.take([&] { return static_cast<int>(step()); }), 0) == 0;
  }

  /// Runs `action` on the memory of `owner`. If the driver refuses, that rules out the path to it, or for this rank's
  /// own memory all paths.
  bool try_for(int owner, const std::function<void()>& action) const {  // NOLINT(modernize-use-nodiscard)
    try {
      action();
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::driver) throw;
      for (int rank = first_; rank < first_ + spec_.ranks; ++rank) {
        if (rank != state_.rank && (rank == owner || owner == state_.rank))
          state_.paths[rank] = {Path::Kind::mapping_failed, false, clipped<sizeof Path::error>(error.what())};
      }
      return false;
    }
  }

  [[nodiscard]] bool map_all(const std::vector<LocalChannel::Message>& messages) const {
    bool is_mapped = true;
    for (int rank = first_; const LocalChannel::Message& message : messages) {
      is_mapped &= try_for(rank, [&] { state_.memory[rank] = SegmentMemory::map(spec_, message.descriptors); });
      ++rank;
    }
    return is_mapped;
  }

  /// Over PCIe, a machine's settings can drop the stores between GPUs that CUDA says have peer access. So a kernel
  /// stores a stamp in each peer, in arrivals that `open_segments` later clears.
  [[nodiscard]] bool stores_arrive() const {
    if (!state_.device.is_cuda()) return true;
    const Queue queue{.device = state_.device, .stream = state_.stream.get()};
    const int own = state_.rank - first_;
    using Stamp = std::array<int, 4>;
    const auto stamp_in = [&](int rank, int place) {
      auto* const stamps = reinterpret_cast<std::byte*>(state_.memory[first_ + rank]->segment().arrivals);
      return padded_matrix(DType::f32, 1, 1, 4).placed_at(stamps + place * sizeof(Stamp));
    };
    std::vector<Stamp> stamps(spec_.ranks);
    const auto copy_stamps = [&](void* to, const void* from) {
      copy_and_wait(state_.device, to, from, stamps.size() * sizeof(Stamp), queue.stream);
    };
    rounds_.take([&] {
      stamps[own].fill(state_.rank + 1);
      copy_stamps(stamp_in(own, 0).data, stamps.data());
      return true;
    });
    rounds_.take([&] {
      for (int peer = 0; peer < spec_.ranks; ++peer) {
        if (peer != own) copy_matrix(queue, stamp_in(own, own), stamp_in(peer, own));
      }
      driver::synchronize(state_.device.index, queue.stream);
      return true;
    });
    return on_all_ranks([&] {
      copy_stamps(stamps.data(), stamp_in(own, 0).data);
      bool have_arrived = true;
      for (int rank = first_; const Stamp& stamp : stamps) {
        if (stamp.front() != rank + 1) state_.paths[rank] = {Path::Kind::stores_are_lost};
        have_arrived &= state_.paths[rank++].may_map();
      }
      return have_arrived;
    });
  }

  /// Writes the table of segments, whose memory the state has by now.
  [[nodiscard]] bool open_segments() const {
    for (int rank = first_; rank < first_ + spec_.ranks; ++rank)
      state_.segments.push_back(state_.memory[rank]->segment());
    state_.memory[state_.rank]->initialize(state_.segments, state_.stream.get());
    return true;
  }

  WorldState& state_;
  const Rounds& rounds_;
  SegmentSpec spec_;
  int first_;
};

}  // namespace

bool connect_domain(WorldState& state, std::span<const Member> members, const Rounds& rounds) {
  const DomainSetUp set_up(state, rounds);
  if (!domains_need_no_mapping(members, state.domain_size)) return set_up.share_descriptors(members.front().token);
  set_up.share_pointers();
  return true;
}

}  // namespace tileweft::detail::comm
