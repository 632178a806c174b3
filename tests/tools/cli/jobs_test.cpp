// Ranks of different jobs, on one machine or posing as two.

#include <poll.h>

#include <future>

#include "comm/bootstrap/lineage.hpp"
#include "comm/bootstrap/meeting.hpp"
#include "comm/bootstrap/sockets/claim.hpp"
#include "comm/bootstrap/sockets/local.hpp"
#include "comm/bootstrap/sockets/mesh.hpp"
#include "comm/bootstrap/sockets/tcp.hpp"
#include "comm/heap/host_meeting.hpp"
#include "tests/support/errors.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;
using detail::comm::Claim;
using testing::HasSubstr;

namespace sockets = detail::comm::sockets;

constexpr ErrorKind failed = ErrorKind::world_failed;

std::string new_name() { return std::to_string(detail::comm::random_number()); }

/// The parameter says whether the ranks meet over TCP.
class Jobs : public testing::TestWithParam<bool> {
 protected:
  /// One rank of two, whose variables are set by hand.
  std::future<Outcome> start(int rank, const std::string& settings) {
    const std::string machines = GetParam() ? fmt::format("LOCAL_WORLD_SIZE=1 TILEWEFT_ROOT=localhost:{}", port) : "";
    return std::async(std::launch::async, [=, this] {
      return run(Scratch(), "collective all-reduce --bytes 1K --device cpu --iterations 1",
                 fmt::format("timeout 60 env RANK={} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} {} {}", rank,
                             closed_port, machines, settings));
    });
  }

  static int free_port() { return detail::comm::tcp::port_of(detail::comm::tcp::listen("127.0.0.1:0")); }

  int port = free_port();
  int closed_port = free_port();
};
INSTANTIATE_TEST_SUITE_P(, Jobs, testing::Bool(), [](const auto& info) { return info.param ? "Tcp" : "Unix"; });

void expect_error(std::future<Outcome>& rank, int status, const std::string& words) {
  const Outcome outcome = rank.get();
  EXPECT_EQ(outcome.status, status);
  EXPECT_THAT(outcome.error, HasSubstr(words));
}

TEST_P(Jobs, ThatNothingTellsApartAreRefused) {
  const std::string settings = "TORCHELASTIC_RUN_ID=none TILEWEFT_TIMEOUT=0.2";
  std::array ranks{start(0, settings), start(1, settings)};
  for (std::future<Outcome>& rank : ranks) expect_error(rank, 2, "set TILEWEFT_JOB");
}

TEST_P(Jobs, PassByARankOfAnother) {
  std::future stale = start(1, "TILEWEFT_TIMEOUT=1 TILEWEFT_JOB=" + new_name());
  std::this_thread::sleep_for(100ms);
  const std::string name = "TILEWEFT_JOB=" + new_name();
  std::future first = start(0, name);
  expect_error(stale, 1, "rank 1 waited 1 s for rank 0");
  EXPECT_EQ(start(1, name).get().status, 0);
  EXPECT_EQ(first.get().status, 0);
}

TEST_P(Jobs, NameASecondClaimToBothProcesses) {
  for (const int rank : {0, 1}) {
    const std::string name = "TILEWEFT_JOB=" + new_name();
    std::array twins{start(rank, name), start(rank, name)};
    for (std::future<Outcome>& twin : twins) expect_error(twin, 1, fmt::format("two processes are rank {}", rank));
  }
}

TEST_P(Jobs, FailOnEveryRankAtASecondClaimThatComesLate) {
  const std::string name = new_name();
  const auto join = [&](int rank) {
    const Launcher launcher{rank, 2, rank, name, GetParam(), fmt::format("127.0.0.1:{}", port)};
    return detail::comm::meet_as_launched({launcher, ""}, Device::cpu(), {.heap_bytes = 0, .timeout = 60s});
  };
  std::future second = std::async(std::launch::async, join, 1);
  const std::array worlds{join(0), second.get()};
  const std::string words = "two processes are rank 1";
  EXPECT_TRUE(refuses([&] { const Claim late(detail::comm::Token(name), 1, Claim::Holder::caller); }, words, failed));
  // Rank 1 never comes, so only a failure ends this. The rank that was claimed is the last to be told.
  EXPECT_TRUE(refuses([&] { detail::comm::meet_on_host(*worlds[0]); }, words, failed));
  worlds[1]->claim.reset();
  EXPECT_TRUE(refuses([&] { worlds[1]->check(); }, words, failed));
}

TEST_P(Jobs, OfTorchrunRefuseARankThatIsOlderThanItsAgents) {
  if (detail::comm::lineage().front().start == 0) GTEST_SKIP() << "this sandbox does not say when a process began";
  const std::string as_torchrun = "TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_ERROR_FILE=error.json ";
  std::future orphan = start(1, as_torchrun);
  const std::string name = "TILEWEFT_JOB=" + new_name();
  std::future old = start(1, as_torchrun + name);
  expect_error(orphan, 1, "torchrun's store does not answer");
  std::future young = start(0, as_torchrun + name);
  for (std::future<Outcome>* rank : {&old, &young}) expect_error(*rank, 1, "before the torchrun of rank 0");
}

/// What a socket is sent until its other end closes.
std::string kinds_sent_to(const detail::Descriptor& socket) {
  for (std::string kinds;; sockets::poll(std::span(&socket, 1), POLLIN, 10ms)) {
    const std::optional received = sockets::receive(socket);
    if (received && received->kind == 0) return kinds;
    if (received) kinds += received->kind;
  }
}

TEST(Meshes, TellNothingToAnEndThatLacksTheToken) {
  const detail::comm::Token token(new_name());
  const auto join = [&](int rank) { return detail::comm::Mesh(token, rank, 2, 60).all_gather({}).size(); };
  const std::string name = sockets::name_of(token.label(), 0);

  detail::Descriptor listener = sockets::listen(name);
  std::future second = std::async(std::launch::async, join, 1);
  sockets::poll(std::span(&listener, 1), POLLIN, 60s);
  const detail::Descriptor called = sockets::accept(listener);
  sockets::send_value(called, 'c', std::uint64_t{1});
  sockets::send_value(called, 'w', std::uint64_t{2});
  EXPECT_EQ(kinds_sent_to(called), "g");
  listener = detail::Descriptor();
  std::future first = std::async(std::launch::async, join, 0);
  EXPECT_EQ(first.get() + second.get(), 4);

  first = std::async(std::launch::async, join, 0);
  detail::Descriptor caller;
  while (!caller.is_open()) caller = sockets::connect(name);
  sockets::send_value(caller, 'g', detail::comm::Token("another").greet(0, 1, 2));
  EXPECT_EQ(kinds_sent_to(caller), "c");
  EXPECT_EQ(join(1) + first.get(), 4);
}

TEST(Claims, OfOneProcessClashOnlyInAMeetingByName) {
  const detail::comm::Token token(new_name());
  Claim first(token, 3, Claim::Holder::family);
  const Claim for_another_world(token, 3, Claim::Holder::family);
  EXPECT_FALSE(first.is_contested());
  EXPECT_TRUE(
      refuses([&] { const Claim second(token, 3, Claim::Holder::caller); }, "two processes are rank 3", failed));
  EXPECT_TRUE(first.is_contested());
}

}  // namespace
}  // namespace tileweft::test
