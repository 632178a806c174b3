// A rank joins in rounds: it compares builds, introduces itself, connects its domain, and if need be opens NCCL.

#include <array>
#include <vector>

#include "comm/bootstrap/build.hpp"
#include "comm/bootstrap/domain.hpp"
#include "comm/bootstrap/meeting.hpp"
#include "runtime/ranks/deferred_free.hpp"

namespace tileweft::detail::comm {
namespace {

/// This comes first, and has the same size in every build, since the later rounds may not.
void require_one_build(const Rounds& rounds) {
  std::vector builds = rounds.gather(clipped<64>(name_of_build()));
  for (int rank = 0; auto& build : builds) {
    build.back() = 0;
    if (build != builds.front()) {
      fail(ErrorKind::invalid_argument, "World: rank {} runs Tileweft {}, but rank 0 runs {}", rank, build.data(),
           builds.front().data());
    }
    ++rank;
  }
}

void connect_over_nccl(WorldState& state, std::span<const Member> members, const Rounds& rounds, const std::string& why,
                       const std::string& host) {
  struct Invitation {
    driver::NcclId id;
    std::array<char, 80> address;
  };
  const bool is_one_machine = std::ranges::all_of(
      members, [&](const Member& member) { return member.host.machine == members.front().host.machine; });
  Endpoint root;  // Where rank 0 listens for reports of failures.
  const auto take_round = [&](const auto& step) {
    return rounds.take([&] {
      try {
        return step();
      } catch (const Error& error) {
        fail(error.kind(), "World: these ranks need NCCL, since {}, but {}", why, error.what());
      }
    });
  };
  const auto invitations = take_round([&] {
    static_cast<void>(driver::nccl_version());
    if (std::ranges::count(state.paths, Path::Kind::stores_are_lost, &Path::kind) > 0 &&
        from_this_process("NCCL_P2P_DISABLE") != "1")
      fail(ErrorKind::unsupported, "NCCL would use the same link; mend it, or set NCCL_P2P_DISABLE=1");
    if (state.rank != 0) return Invitation{};
    root = open_endpoint(host.empty() && is_one_machine ? "127.0.0.1" : host);
    return Invitation{driver::make_nccl_id(), clipped<80>(root.address)};
  });
  take_round([&] {
    root.address = invitations.front().address.data();
    state.nccl = std::make_unique<NcclTransport>(invitations.front().id, root, members.front().token, state);
    return true;
  });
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
  const Rounds rounds{size, all_gather_bytes};
  require_one_build(rounds);
  const std::vector<Member> members = rounds.take([&] { return introduce(rank, device, options); });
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
  const auto is_own_thread = [&](const Member& member) { return share_process(member, own); };
  if (device.is_cuda() && std::ranges::count_if(members, is_own_thread) > 1) state->defers_frees = defer_frees();
  rounds.take([&] {
    state->paths = find_paths(own, members);
    if (device.is_cuda()) state->stream = driver::create_stream(device.index);
    state->use_stream(state->stream.get());
    return true;
  });

  std::vector<Reach> reaches;
  do {
    state->memory.clear();
    reaches = rounds.take([&] {
      // Every thread of this world is here, so none has a call half made.
      if (state->defers_frees) free_deferred();
      return reach_of(rank, state->paths);
    });
    state->domain_size = choose_domain_size(members, reaches);
  } while (!connect_domain(*state, members, rounds));

  const std::string why = why_nccl(members, reaches);
  state->has_atomics = why.empty() && std::ranges::all_of(reaches, &Reach::has_atomics);
  if (!why.empty()) connect_over_nccl(*state, members, rounds, why, host);
  return state;
}

}  // namespace tileweft::detail::comm
