#include "comm/bootstrap/roster.hpp"

#include "comm/bootstrap/paths.hpp"
#include "runtime/device.hpp"
#include "tests/support/errors.hpp"

namespace tileweft::detail::comm {
namespace {

using test::refuses;

std::vector<Member> on_gpus(const std::vector<int>& gpus, bool as_processes = false) {
  std::vector<Member> members;
  for (const int gpu : gpus) {
    Member& member = members.emplace_back(introduce(static_cast<int>(members.size()), Device::cpu(), {}));
    member.device = Device::cuda(as_processes ? 0 : gpu);
    member.gpu = {static_cast<std::uint8_t>(gpu)};
    member.processors = 132;
    member.hardware_queues = 8;
    member.host.process = as_processes ? member.rank : 0;
  }
  return members;
}

TEST(Roster, GivesEveryRankTheSmallestShare) {
  EXPECT_EQ(check_roster(on_gpus({0, 1})), 132);
  EXPECT_EQ(check_roster(on_gpus({0, 1, 0, 0})), 44);
  EXPECT_EQ(check_roster(on_gpus({0, 1, 2}, true)), 132) << "each process calls its GPU cuda:0";
}

/// `strangers` cannot map each other's memory.
int domain_size_of(const std::vector<Member>& members, const std::function<bool(int, int)>& strangers) {
  std::vector<Reach> reaches;
  for (const Member& own : members) {
    std::vector<Path> paths;
    paths.reserve(members.size());
    for (const Member& other : members)
      paths.push_back({strangers(own.rank, other.rank) ? Path::Kind::no_peer_access : Path::Kind::peer_access});
    reaches.push_back(reach_of(own.rank, paths));
  }
  return choose_domain_size(members, reaches);
}

TEST(Roster, MakesTheLargestEqualDomainsOfConsecutiveRanks) {
  const auto in_groups = [](const std::vector<int>& groups) {
    return domain_size_of(on_gpus(groups), [&](int rank, int peer) { return groups[rank] != groups[peer]; });
  };
  EXPECT_EQ(in_groups({0, 0, 0}), 3);
  EXPECT_EQ(in_groups({0, 0, 0, 1, 1, 1}), 3);
  EXPECT_EQ(in_groups({0, 0, 0, 0, 1, 1}), 2);
  EXPECT_EQ(in_groups({0, 0, 1}), 1);
  EXPECT_EQ(in_groups({0, 1, 0, 1}), 1);
  EXPECT_EQ(domain_size_of(on_gpus({0, 1, 2, 3}), [](int rank, int peer) { return rank == 3 && peer == 0; }), 2)
      << "one direction is enough";
}

TEST(Roster, RefusesWhatNcclCannotServe) {
  const auto refuses_with = [](const std::function<void(Member&)>& change, const std::string& words) {
    std::vector<Member> members = on_gpus({0, 1});
    std::ranges::for_each(members, change);
    const auto choose = [&] { domain_size_of(members, [](int rank, int peer) { return rank > peer; }); };
    return refuses(choose, "rank 1 has no peer access to rank 0, " + words, ErrorKind::unsupported);
  };
  EXPECT_TRUE(
      refuses_with([](Member& member) { member.transport = Transport::memory; }, "but the transport is memory"));
  EXPECT_TRUE(refuses_with([](Member& member) { member.link = Link::host; }, "so the link cannot be host memory"));
  EXPECT_TRUE(refuses_with([](Member& member) { member.device = Device::cpu(); }, "but NCCL cannot join ranks on the"));
}

TEST(Roster, RefusesMoreRanksThanAGpuCanRunAtOnce) {
  EXPECT_TRUE(
      refuses([] { check_roster(on_gpus(std::vector(9, 0))); }, "CUDA_DEVICE_MAX_CONNECTIONS", ErrorKind::unsupported));
  EXPECT_EQ(check_roster(on_gpus(std::vector(9, 0), true)), 14) << "each process has its own queues";
  EXPECT_TRUE(refuses([] { check_roster(on_gpus(std::vector(67, 0))); }, "allow at most 66", ErrorKind::unsupported));
}

TEST(Roster, RefusesRanksThatDisagree) {
  const auto refuses_with = [](const std::function<void(Member&)>& change, const std::string& words, ErrorKind kind) {
    std::vector<Member> members = on_gpus({0, 1});
    change(members[1]);
    return refuses([&] { check_roster(members); }, words, kind);
  };
  constexpr ErrorKind invalid = ErrorKind::invalid_argument;
  EXPECT_TRUE(refuses_with([](Member& member) { member.rank = 0; }, "in the place of rank 1", invalid));
  EXPECT_TRUE(refuses_with([](Member& member) { member.device = Device::cpu(); }, "all CPU or all GPU", invalid));
  EXPECT_TRUE(refuses_with([](Member& member) { member.timeout_seconds = 2; }, "timeout is 2 s on rank 1", invalid));
  EXPECT_TRUE(refuses_with([](Member& member) { member.sm_limit = 2; }, "sm_limit is 2 on rank 1", invalid));
  EXPECT_TRUE(refuses_with([](Member& member) { member.link = Link::host; }, "another link", invalid));
  EXPECT_TRUE(refuses_with([](Member& member) { member.transport = Transport::nccl; }, "another transport", invalid));
}

}  // namespace
}  // namespace tileweft::detail::comm
