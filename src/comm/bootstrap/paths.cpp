#include "comm/bootstrap/paths.hpp"

#include <algorithm>
#include <string_view>

#include "runtime/fail.hpp"

namespace tileweft::detail::comm {
namespace {

Path path_between(const Member& own, const Member& other) {
  using enum Path::Kind;
  if (other.rank != own.rank && own.transport == Transport::nccl) return {nccl_is_asked_for};
  if (other.host.machine != own.host.machine) return {other_machine};
  const bool heaps_have_atomics = !own.device.is_cuda() || own.link == Link::direct;
  if (other.gpu == own.gpu) return {same_device, heaps_have_atomics};
  const std::optional<driver::PeerLink> link = driver::link_to(own.device.index, other.gpu);
  if (!link) return {unseen_gpu};
  return link->has_access ? Path{peer_access, link->has_atomics && heaps_have_atomics} : Path{no_peer_access};
}

}  // namespace

std::string Path::text(std::string_view peers) const {
  switch (kind) {
    case Kind::same_device:
      return fmt::format("shares a device with {}", peers);
    case Kind::peer_access:
      return fmt::format("has peer access to {}, {} atomics", peers, has_atomics ? "with" : "without");
    case Kind::unseen_gpu:
      return fmt::format("cannot see the GPU of {}, and so assumes no atomics", peers);
    case Kind::nccl_is_asked_for:
      return fmt::format("is asked to reach {} through NCCL", peers);
    case Kind::other_machine:
      return fmt::format("is on another machine than {}", peers);
    case Kind::no_peer_access:
      return fmt::format("has no peer access to {}", peers);
    case Kind::mapping_failed:
      return fmt::format("could not map the memory of {} ({})", peers,
                         std::string_view(error.begin(), std::ranges::find(error, 0)));
    case Kind::stores_are_lost:
      break;
  }
  return fmt::format("did not receive a store from {} (are PCIe ACS or the IOMMU on?)", peers);
}

std::vector<Path> find_paths(const Member& own, std::span<const Member> members) {
  std::vector<Path> paths;
  for (const Member& other : members) paths.push_back(path_between(own, other));
  return paths;
}

Reach reach_of(int rank, std::span<const Path> paths) {
  Reach reach{rank, rank + 1, std::ranges::all_of(paths, &Path::has_atomics), paths[rank]};
  while (reach.begin > 0 && paths[reach.begin - 1].may_map()) --reach.begin;
  while (reach.end < std::ssize(paths) && paths[reach.end].may_map()) ++reach.end;
  if (reach.stranger() < std::ssize(paths)) reach.obstacle = paths[reach.stranger()];
  return reach;
}

std::string why_nccl(std::span<const Member> members, std::span<const Reach> reaches) {
  if (members.front().transport == Transport::nccl) return "the transport is NCCL";
  const auto found = std::ranges::find_if(reaches, [](const Reach& reach) { return !reach.obstacle.may_map(); });
  if (found == reaches.end()) return "";
  return fmt::format("rank {} {}", found - reaches.begin(),
                     found->obstacle.text(fmt::format("rank {}", found->stranger())));
}

int choose_domain_size(std::span<const Member> members, std::span<const Reach> reaches) {
  const Member& first = members.front();
  if (const std::string why = why_nccl(members, reaches); !why.empty()) {
    constexpr ErrorKind unsupported = ErrorKind::unsupported;
    if (first.transport == Transport::memory) fail(unsupported, "World: {}, but the transport is memory", why);
    if (!first.device.is_cuda()) fail(unsupported, "World: {}, but NCCL cannot join ranks on the CPU", why);
    if (first.link == Link::host) fail(unsupported, "World: {}, so the link cannot be host memory", why);
  }
  const auto ranks = static_cast<int>(members.size());
  const auto fits = [&](int size) {
    return ranks % size == 0 && std::ranges::all_of(members, [&](const Member& member) {
             const int begin = member.rank / size * size;
             return reaches[member.rank].begin <= begin && reaches[member.rank].end >= begin + size;
           });
  };
  int size = ranks;
  while (!fits(size)) --size;
  return size;
}

}  // namespace tileweft::detail::comm
