// Two processes that pose as two hosts.

#include <gmock/gmock.h>

#include <future>

#include "comm/bootstrap/sockets/tcp.hpp"
#include "tests/support/devices.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

using testing::HasSubstr;
using TwoHosts = OnGpu;

std::array<Outcome, 2> run_on_two_hosts(const std::string& arguments, const std::string& prelude = "") {
  const int port = detail::comm::tcp::port_of(detail::comm::tcp::listen("127.0.0.1:0"));
  const auto run_rank = [&](int rank) {
    return run(Scratch(), arguments,
               fmt::format("TILEWEFT_RANK={0} TILEWEFT_WORLD_SIZE=2 TILEWEFT_LOCAL_RANK=0 TILEWEFT_LOCAL_SIZE=1 "
                           "TILEWEFT_JOB=hosts{1} TILEWEFT_ROOT=127.0.0.1:{1} NCCL_HOSTID=host{0} "
                           "NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 {2}",
                           rank, port, prelude));
  };
  std::future second = std::async(std::launch::async, run_rank, 1);
  return {run_rank(0), second.get()};
}

TEST_F(TwoHosts, RunEveryCollectiveAndScheduleOverNccl) {
  const auto [first, second] = run_on_two_hosts("selftest --iterations 1 --json" + on(gpu));
  ASSERT_EQ(first.status + second.status, 0) << first.error << second.error;
  fmt::print("{}", first.out);
  EXPECT_TRUE(first.json()["verified"]);
  EXPECT_EQ(first.json()["transport"], "nccl");
  EXPECT_EQ(first.json()["schedules"]["count"], 1);
}

TEST_F(TwoHosts, TimeAProductInAGraph) {
  const auto [first, second] =
      run_on_two_hosts("dist-gemm --schedule all-reduce --m 500 --n 700 --k 900 --iterations 2 --json" + on(gpu));
  ASSERT_EQ(first.status + second.status, 0) << first.error << second.error;
  EXPECT_GT(first.json()["communication_ms"], 0);
  EXPECT_FALSE(first.json().contains("fused_ms"));
}

TEST_F(TwoHosts, AreReportedByTheDoctor) {
  const auto [first, second] = run_on_two_hosts("doctor --iterations 1 --json" + on(gpu));
  ASSERT_EQ(first.status + second.status, 0) << first.out << second.error;
  EXPECT_EQ(first.json()["paths"][0]["way"], "nccl");
  EXPECT_EQ(first.json()["paths"][0]["why"], "rank 0 is on another machine than rank 1");
  EXPECT_GT(first.json()["benchmark"][0]["ours_us"], 0);
}

TEST(TwoHostsOnTheCpu, GetAReportFromTheDoctorThoughTheyCannotJoin) {
  const auto [first, second] = run_on_two_hosts("doctor --device cpu");
  EXPECT_EQ(first.status, 1);
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(first.out, testing::ContainsRegex("tileweft +0\\.[0-9.]+\\+[0-9a-f]{12}\n"));
  EXPECT_THAT(first.out, testing::ContainsRegex("FAILED +World: rank 0 is on another machine than rank 1"));
}

TEST(TwoHostsOnTheCpu, MeetAndAreRefused) {
  for (const Outcome& outcome : run_on_two_hosts("selftest --device cpu")) {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.error,
                HasSubstr("rank 0 is on another machine than rank 1, but NCCL cannot join ranks on the CPU"));
  }
  EXPECT_THAT(run(Scratch(), "selftest --device cpu", "TILEWEFT_TRANSPORT=mail").error,
              HasSubstr("must be memory or nccl"));
}

TEST(TwoHostsOnTheCpu, NeedARoot) {
  EXPECT_THAT(run(Scratch(), "selftest --device cpu", "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1").error,
              HasSubstr("TILEWEFT_ROOT must be"));
}

TEST_F(TwoHosts, SayWhenNcclIsMissing) {
  for (const Outcome& outcome : run_on_two_hosts("selftest" + on(gpu), "TILEWEFT_NCCL_LIBRARY=nowhere.so")) {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.error,
                HasSubstr("need NCCL, since rank 0 is on another machine than rank 1, but NCCL was not"));
  }
}

}  // namespace
}  // namespace tileweft::test
