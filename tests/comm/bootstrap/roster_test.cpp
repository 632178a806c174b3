#include "comm/bootstrap/roster.hpp"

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
    member.process = as_processes ? member.rank : 0;
  }
  return members;
}

TEST(Roster, GivesEveryRankTheSmallestShare) {
  EXPECT_EQ(check_roster(on_gpus({0, 1})), 132);
  EXPECT_EQ(check_roster(on_gpus({0, 1, 0, 0})), 44);
  EXPECT_EQ(check_roster(on_gpus({0, 1, 2}, true)), 132) << "each process calls its GPU cuda:0";
}

TEST(Roster, JudgesEachLink) {
  const Topology topology{
      .find = [](const driver::GpuName& name) { return name[0] < 4 ? std::optional<int>(name[0]) : std::nullopt; },
      .can_access_peer = [](int /*gpu*/, int peer) { return peer != 3; },
      .has_peer_atomics = [](int /*gpu*/, int peer) { return peer == 1; }};
  const auto has_atomics = [&](int peer) {
    const std::vector<Member> members = on_gpus({0, peer});
    return find_reach(members[0], members, topology).has_atomics;
  };
  EXPECT_TRUE(has_atomics(0) && has_atomics(1));
  EXPECT_FALSE(has_atomics(2));
  EXPECT_FALSE(has_atomics(4)) << "nothing is known of a GPU that cannot be seen";
  const std::vector<Member> members = on_gpus({0, 4, 3});
  EXPECT_EQ(find_reach(members[0], members, topology).stranger, 2);
}

TEST(Roster, TurnsToNcclWhenItMustOrIsAsked) {
  const auto transport = [](const std::function<void(Member&)>& change, std::optional<int> stranger = std::nullopt) {
    std::vector<Member> members = on_gpus({0, 1});
    std::ranges::for_each(members, change);
    const Topology nothing_seen{[](const driver::GpuName&) { return std::nullopt; }, nullptr, nullptr};
    return choose_transport(members, std::array{find_reach(members[0], members, nothing_seen), Reach{stranger, false}});
  };
  const auto apart = [](Member& member) { member.machine = member.rank; };
  constexpr ErrorKind unsupported = ErrorKind::unsupported;
  EXPECT_EQ(transport([](Member&) {}), Transport::memory);
  EXPECT_EQ(transport([](Member&) {}, 0), Transport::nccl);
  EXPECT_EQ(transport(apart), Transport::nccl);
  EXPECT_EQ(transport([](Member& member) { member.transport = Transport::nccl; }), Transport::nccl);
  EXPECT_TRUE(refuses([&] { transport([](Member& member) { member.transport = Transport::memory; }, 0); },
                      "rank 1 has no peer access to rank 0, but the transport is memory", unsupported));
  EXPECT_TRUE(refuses([&] { transport([](Member& member) { member.link = Link::host; }, 0); }, "cannot be host memory",
                      unsupported));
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
