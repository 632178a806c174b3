// A rank joins in rounds: it introduces itself, checks its links, makes its memory, and maps everyone's.

#include <array>
#include <type_traits>
#include <vector>

#include "comm/bootstrap/meeting.hpp"
#include "comm/bootstrap/roster.hpp"
#include "comm/state.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::comm {
namespace {

/// Runs `step` and gathers its result from every rank. If it throws on any, the first such error is thrown on all,
/// so that no rank is left waiting for one that has given up.
template <class Step, class Result = std::invoke_result_t<Step>>
std::vector<Result> all_ranks(int size, const AllGatherBytes& all_gather_bytes, const Step& step) {
  struct Outcome {
    Result result;
    ErrorKind kind;
    std::array<char, 256> error;
  };
  Outcome mine{};
  try {
    mine.result = step();
  } catch (const Error& error) {
    mine.kind = error.kind();
    std::string_view(error.what()).copy(mine.error.data(), mine.error.size() - 1);
  }
  std::vector<Outcome> outcomes(size);
  all_gather_bytes(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(outcomes)));
  std::vector<Result> results;
  for (Outcome& outcome : outcomes) {
    outcome.error.back() = 0;
    if (outcome.error.front() != 0) fail(outcome.kind, "{} (on rank {})", outcome.error.data(), results.size());
    results.push_back(outcome.result);
  }
  return results;
}

/// Writes the table of segments, whose memory `state` has by now.
void open_segments(WorldState& state) {
  for (const auto& memory : state.memory)
    state.segments.push_back((memory ? memory : state.memory[state.rank])->segment());
  if (state.device.is_cuda()) state.stream = driver::create_stream(state.device.index);
  state.use_stream(state.stream.get());
  state.memory[state.rank]->initialize(state.segments, state.stream.get());
}

void connect_over_nccl(WorldState& state, const SegmentSpec& spec, std::span<const Member> members,
                       const AllGatherBytes& all_gather_bytes, const std::string& host) {
  struct Invitation {
    driver::NcclId id;
    std::array<char, 80> address;
  };
  const bool is_one_machine = std::ranges::count(members, members.front().machine, &Member::machine) == state.size;
  Endpoint root;  // Where rank 0 listens for reports of failures.
  const auto invitations = all_ranks(state.size, all_gather_bytes, [&] {
    driver::require_nccl();
    state.memory.resize(state.size);
    state.memory[state.rank] = SegmentMemory::create(spec);
    open_segments(state);
    if (state.rank != 0) return Invitation{};
    root = open_endpoint(host.empty() && is_one_machine ? "127.0.0.1" : host);
    Invitation invitation{driver::make_nccl_id(), {}};
    root.address.copy(invitation.address.data(), invitation.address.size() - 1);
    return invitation;
  });
  all_ranks(state.size, all_gather_bytes, [&] {
    root.address = invitations.front().address.data();
    state.nccl = std::make_unique<NcclTransport>(invitations.front().id, root, members.front().token, state.handle(),
                                                 state.device.index, state.timeout_seconds);
    for (int rank = 0; rank < state.size; ++rank) state.segments[rank].host = &state.nccl->words_of(rank);
    return true;
  });
}

void connect_threads(WorldState& state, const SegmentSpec& spec, std::span<const Member> members,
                     const AllGatherBytes& all_gather_bytes) {
  std::shared_ptr<SegmentMemory> own;
  const std::vector<std::uint64_t> ids = all_ranks(state.size, all_gather_bytes, [&] {
    own = SegmentMemory::create(spec);
    return own->id();
  });
  all_ranks(state.size, all_gather_bytes, [&] {
    for (const Member& member : members) {
      if (member.device != state.device) driver::enable_peer_access(state.device.index, member.device.index);
      state.memory.push_back(SegmentMemory::find(ids[member.rank]));
      if (!state.memory.back()) fail(ErrorKind::world_failed, "World: rank {} has left", member.rank);
    }
    open_segments(state);
    return true;
  });
}

void connect_processes(WorldState& state, const SegmentSpec& spec, std::uint64_t token) {
  std::unique_ptr channel = open_local_channel(token, state.rank, state.size, state.timeout_seconds);
  const AllGatherBytes over_channel = all_gather_over(*channel);
  std::vector<Descriptor> own;
  all_ranks(state.size, over_channel, [&] {
    own = SegmentMemory::create_shareable(spec);
    return true;
  });
  const std::vector messages = channel->all_gather({}, own);
  std::vector<HostWords*> words;
  all_ranks(state.size, over_channel, [&] {
    for (const LocalChannel::Message& message : messages)
      words.push_back(state.memory.emplace_back(SegmentMemory::map(spec, message.descriptors))->segment().host);
    open_segments(state);
    return true;
  });
  state.watcher = std::make_unique<Watcher>(std::move(channel), state.rank, words, state.timeout_seconds);
}

}  // namespace

void check_rank(int rank, int size) {
  if (size < 1 || size > max_ranks) {
    fail(ErrorKind::invalid_argument, "World: size is {}, but must be from 1 to {}", size, max_ranks);
  }
  if (rank < 0 || rank >= size) {
    fail(ErrorKind::invalid_argument, "World: rank is {}, but must be from 0 to {}", rank, size - 1);
  }
}

std::unique_ptr<WorldState> join_world(int rank, int size, Device device, const AllGatherBytes& all_gather_bytes,
                                       const WorldOptions& options, const std::string& host) {
  check_rank(rank, size);
  if (!all_gather_bytes) fail(ErrorKind::invalid_argument, "World: the all-gather callback is empty");
  if (!device.is_cuda()) device = Device::cpu();
  const std::vector<Member> members =
      all_ranks(size, all_gather_bytes, [&] { return introduce(rank, device, options); });
  const Member& own = members[rank];

  auto state = std::make_unique<WorldState>(options.heap_bytes);
  state->rank = rank;
  state->size = size;
  state->device = device;
  state->timeout_seconds = own.timeout_seconds;
  state->processors = check_roster(members);
  state->shares_gpu = device.is_cuda() && ranks_beside(members, own) > 1;
  state->shares_context = device.is_cuda() && ranks_beside(members, own, true) > 1;
  state->link = options.link;
  const std::vector<Reach> reaches =
      all_ranks(size, all_gather_bytes, [&] { return find_reach(own, members, this_machine()); });
  const Transport transport = choose_transport(members, reaches);
  state->has_atomics = transport == Transport::memory && std::ranges::all_of(reaches, &Reach::has_atomics);

  const SegmentSpec spec{device, size, options.heap_bytes, options.link};
  if (transport == Transport::nccl) {
    connect_over_nccl(*state, spec, members, all_gather_bytes, host);
  } else if (std::ranges::count(members, own.process, &Member::process) == size) {
    connect_threads(*state, spec, members, all_gather_bytes);
  } else {
    connect_processes(*state, spec, members.front().token);
  }
  return state;
}

}  // namespace tileweft::detail::comm
