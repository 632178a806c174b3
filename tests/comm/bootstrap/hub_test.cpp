#include "comm/bootstrap/sockets/hub.hpp"

#include <fmt/format.h>

#include <future>
#include <utility>

#include "comm/nccl/network.hpp"
#include "tests/support/errors.hpp"

namespace tileweft::detail::comm {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class Hubs : public testing::Test {
 protected:
  /// Returns the error message, if there is one.
  std::future<std::string> join(int rank, int size, double timeout = 60, int rounds = 20,
                                const std::string& job = "ours") {
    return std::async(std::launch::async, [=, this]() -> std::string {
      try {
        Hub hub({address, Token(job), rank, size}, listener, timeout);
        for (int round = 0; round < rounds; ++round) {
          const std::vector mine(1 + round * 300, rank + round);
          std::vector<int> all(mine.size() * size);
          hub.all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
          for (std::size_t i = 0; i < all.size(); ++i) {
            if (std::cmp_not_equal(all[i], i / mine.size() + round)) return "a wrong value";
          }
        }
        return "";
      } catch (const Error& error) {
        return error.what();
      }
    });
  }

  tcp::Listener listener = tcp::listen("127.0.0.1:0");
  std::string address = fmt::format("127.0.0.1:{}", tcp::port_of(listener));
};

TEST_F(Hubs, GatherThoughStrangersCall) {
  tcp::Connection babbler(tcp::connect(address, 1s));
  babbler.send(std::as_bytes(std::span("GET / HTTP/1.0\r\n\r\n")));
  babbler.pump();
  std::vector<Descriptor> silent(100);
  for (Descriptor& socket : silent) socket = tcp::connect(address, 1s);
  silent.front() = Descriptor();
  std::future other_job = join(1, 4, 0.1, 1, "theirs");
  std::array ranks{join(3, 4), join(1, 4), join(0, 4), join(2, 4)};
  for (std::future<std::string>& rank : ranks) EXPECT_EQ(rank.get(), "");
  listener.clear();
  EXPECT_THAT(other_job.get(), HasSubstr("rank 1 waited 0.1 s for rank 0 to answer at 127.0.0.1:"));
}

TEST_F(Hubs, SayThatTheyMetAnotherJob) {
  std::array ranks{join(0, 2, 1), join(1, 2, 0.5, 1, "theirs")};
  for (std::future<std::string>& rank : ranks) EXPECT_THAT(rank.get(), HasSubstr("a process of another job"));
}

TEST_F(Hubs, TellARootThatLacksTheTokenNothingButAGreeting) {
  std::future rank = join(1, 2, 0.5);
  tcp::Connection caller;
  while (!caller.is_open()) caller = tcp::Connection(tcp::accept(listener));
  caller.send(std::vector<std::byte>(100));
  while (caller.is_open()) caller.pump();
  EXPECT_EQ(caller.received.size(), sizeof(Greeting));
  EXPECT_THAT(rank.get(), HasSubstr("waited 0.5 s for rank 0 to answer"));
}

TEST_F(Hubs, KnowTheAddressAtWhichTheyMet) {
  listener = tcp::listen("127.0.0.2:0");
  address = fmt::format("127.0.0.2:{}", tcp::port_of(listener));
  std::future other = join(1, 2);
  EXPECT_EQ(Hub({address, Token("ours"), 0, 2}, listener, 60).own_host(), "127.0.0.2");
  EXPECT_THAT(other.get(), HasSubstr("rank 0 has left"));
}

TEST_F(Hubs, TellEveryRankWhoIsMissing) {
  std::array ranks{join(0, 3, 1), join(1, 3, 1)};
  for (std::future<std::string>& rank : ranks) EXPECT_THAT(rank.get(), HasSubstr("waited 1 s for rank 2 to join"));
}

TEST_F(Hubs, LetANetworkBlameABrokenCarrierOnARankThatLeavesSoonAfter) {
  const Endpoint root = open_endpoint("127.0.0.1");
  for (const bool leaves : {true, false}) {
    std::future other = std::async(std::launch::async, [&] { return open_broadcast_channel(root, 7, 1, 2, 60); });
    HostWords words{};
    Network network(open_broadcast_channel(root, 7, 0, 2, 60), 0, 2, words, 60, {[] { return false; }, [] {}});
    std::unique_ptr hub = other.get();
    const std::jthread leaver([&] {
      std::this_thread::sleep_for(20ms);
      if (leaves) hub.reset();
    });
    network.give_up(Operation::all_reduce);
    const Failure failure = Failure::unpack(words.failure);
    EXPECT_EQ(failure.cause, leaves ? Failure::Cause::abandoned : Failure::Cause::transport);
    EXPECT_EQ(failure.culprit, leaves ? 1 : 0);
  }
}

TEST_F(Hubs, NameARankThatLeaves) {
  for (const int leaver : {0, 2}) {
    const auto rounds = [&](int rank) { return rank == leaver ? 1 : 2; };
    std::array ranks{join(0, 3, 60, rounds(0)), join(1, 3, 60, rounds(1)), join(2, 3, 60, rounds(2))};
    for (int rank = 0; rank < 3; ++rank)
      EXPECT_THAT(ranks.at(rank).get(), HasSubstr(rank == leaver ? "" : fmt::format("rank {} has left", leaver)));
  }
}

TEST_F(Hubs, RefuseAnotherSizeAndASecondOfOneRank) {
  std::array sizes{join(0, 3), join(1, 2)};
  for (std::future<std::string>& rank : sizes)
    EXPECT_THAT(rank.get(), HasSubstr("the size is 2 on rank 1, but 3 on rank 0"));
  std::array twins{join(0, 3), join(1, 3), join(1, 3)};
  for (std::future<std::string>& rank : twins) EXPECT_THAT(rank.get(), HasSubstr("two processes are rank 1"));
}

TEST_F(Hubs, NameABadAddress) {
  for (const char* bad : {"29500", "127.0.0.1", ":1", "127.0.0.1:", "127.0.0.1:65536", "127.0.0.1:1x"})
    EXPECT_TRUE(test::refuses([&] { tcp::listen(bad); }, "must be HOST:PORT")) << bad;
  EXPECT_TRUE(test::refuses([&] { tcp::listen(address); }, "the rank 0 of another job", ErrorKind::world_failed));
}

TEST(Listeners, AreOnlyOnTheAddressThatWasNamed) {
  for (const Descriptor& socket : tcp::listen("localhost:0")) EXPECT_TRUE(tcp::is_loopback(tcp::host_of(socket)));
  for (const char* host : {"127.0.1.1", "::1", "198.51.100.7"})
    EXPECT_THAT(tcp::hosts_named(host, ""), testing::ElementsAre(host));
}

TEST(Listeners, AreOnARealAddressThoughTheMachinesNameIsLoopback) {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  const std::vector hosts = tcp::hosts_named(name.data(), "");
  if (hosts.empty() || std::string_view(name.data()).starts_with("localhost")) GTEST_SKIP() << "it has no name";
  EXPECT_EQ(std::ranges::all_of(hosts, tcp::is_loopback), tcp::is_loopback(tcp::own_hosts("").front()));
}

TEST(Interfaces, ArePickedAsNcclPicksThem) {
  for (const char* rule : {"lo", "l", "=lo", "nothing,lo"})
    EXPECT_EQ(tcp::own_hosts(rule).front(), "127.0.0.1") << rule;
  EXPECT_TRUE(test::refuses([] { tcp::own_hosts("=l"); }, "NCCL_SOCKET_IFNAME='=l'"));
}

}  // namespace
}  // namespace tileweft::detail::comm
