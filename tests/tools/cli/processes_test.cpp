// Ranks as processes.

#include <csignal>
#include <fstream>
#include <future>

#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

TILEWEFT_SUITE_ON_EACH_DEVICE(Processes);
TILEWEFT_SUITE_ON_EACH_DEVICE(RankCommands);
using ProcessesOverNccl = OnGpu;

std::string unique_name() {
  return fmt::format("test {} {}", ::getpid(), std::chrono::steady_clock::now().time_since_epoch().count());
}

/// Returns what the survivors print.
std::vector<std::string> survive(Device device, int victim, int signal, const std::string& moment,
                                 bool as_hosts = false) {
  const Scratch scratch;
  const auto program = std::filesystem::canonical("/proc/self/exe").parent_path() / "tileweft_test_rank";
  const std::string line = fmt::format(
      "cd '{}'; for rank in 0 1 2; do {} '{}' '{}' $rank 3 {} {} {} {} >$rank & if [ $rank = {} ]; then victim=$!; "
      "else "
      "others=\"$others $!\"; fi; "
      "done; wait $others; kill -9 $victim 2>/dev/null",
      scratch.path(""), as_hosts ? "NCCL_HOSTID=host$rank NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1" : "",
      program.string(), unique_name(), device.is_cuda() ? "cuda" : "cpu", victim, signal, moment, victim);
  static_cast<void>(std::system(line.c_str()) == 0);  // NOLINT(bugprone-command-processor,concurrency-mt-unsafe)
  return {scratch.read(std::to_string((victim + 1) % 3)), scratch.read(std::to_string((victim + 2) % 3))};
}

TEST_P(Processes, SurvivorsNameALostRankAndMakeANewWorld) {
  struct Accident {
    int victim;
    int signal;  ///< With 0, it never starts.
    std::string moment;
  };
  for (const auto& [victim, signal, moment] : std::vector<Accident>{{0, 0, "joining"},
                                                                    {2, 0, "joining"},
                                                                    {1, SIGKILL, "joining"},
                                                                    {0, SIGSTOP, "joining"},
                                                                    {0, SIGKILL, "calling"},
                                                                    {2, SIGSTOP, "calling"}}) {
    for (const std::string& output : survive(device(), victim, signal, moment)) {
      fmt::print("rank {}, signal {} while {}: {}", victim, signal, moment, output.substr(0, output.find('\n') + 1));
      EXPECT_THAT(output,
                  ContainsRegex(fmt::format("(2 s for rank {0}( to join| \\(call|;)|rank {0} has left)", victim)));
      EXPECT_THAT(output, HasSubstr("the new world is right"));
    }
  }
}

TEST_F(ProcessesOverNccl, SurvivorsNameALostRankAndMakeANewWorld) {
  for (const auto& [victim, signal] : {std::pair(1, SIGKILL), {0, SIGSTOP}}) {
    for (const std::string& output : survive(gpu, victim, signal, "calling", true)) {
      fmt::print("rank {}, signal {}: {}", victim, signal, output);
      EXPECT_THAT(output, ContainsRegex(fmt::format("(2 s for rank {0}( \\(call|;)|rank {0} has left)", victim)));
      EXPECT_THAT(output, HasSubstr("the new world is right"));
    }
  }
}

std::string names_in_use() {
  std::string names;
  std::ifstream sockets("/proc/net/unix");
  for (std::string word; sockets >> word;) names += word.starts_with("@tileweft") ? word : "";
  for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) names += file.path().string();
  return names;
}

TEST(MeetingPoints, LeaveNothingBehindAfterAKill) {
  const std::string before = names_in_use();
  const Outcome outcome = run(Scratch(), "remote load --device cpu",
                              "TILEWEFT_RANK=0 TILEWEFT_WORLD_SIZE=2 TILEWEFT_JOB=$$ timeout -s KILL 0.5");
  EXPECT_EQ(outcome.status, 128 + SIGKILL);
  survive(Device::cpu(), 1, SIGKILL, "calling");
  EXPECT_EQ(names_in_use(), before);
}

TEST(MeetingPoints, RefuseASecondOfOneRankAndAnotherSize) {
  const std::string name = unique_name();
  const auto join = [&](int rank, int size) -> std::string {
    try {
      World::meet(name, rank, size, Device::cpu(), {.heap_bytes = 0});
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  };
  std::array twins{std::async(std::launch::async, join, 0, 2), std::async(std::launch::async, join, 0, 2)};
  for (std::future<std::string>& twin : twins) EXPECT_THAT(twin.get(), HasSubstr("two processes are rank 0"));

  auto larger = std::async(std::launch::async, join, 0, 3);
  EXPECT_THAT(join(1, 2), HasSubstr("the size is 2 on rank 1, but 3 on rank 0"));
  EXPECT_THAT(larger.get(), HasSubstr("the size is 2 on rank 1"));
}

TEST_P(Processes, PassTheSelfTest) {
  for (const int ranks : {2, 4}) {
    const Outcome outcome =
        run(Scratch(), fmt::format("selftest --processes --iterations 5 --json --ranks {}", ranks) + on(device()));
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    fmt::print("{}", outcome.out);
    EXPECT_TRUE(outcome.json()["processes"] && outcome.json()["verified"]);
    EXPECT_GE(outcome.json()["collective"]["count"], 100);
  }
}

TEST_P(Processes, AreReportedByTheDoctor) {
  const Outcome outcome = run(Scratch(), "doctor --processes --iterations 1 --json --ranks 3" + on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.error;
  const nlohmann::json report = outcome.json();
  EXPECT_EQ(report["members"][2]["process"], 2);
  EXPECT_EQ(report["members"][2]["machine"], 0);
  EXPECT_EQ(report["paths"].size(), 4);
  EXPECT_EQ(report["paths"][0], nlohmann::json::parse(R"({"from": 0, "to": [1, 2], "way": "memory",
                                                          "why": "rank 0 shares a device with ranks 1 to 2"})"));
  EXPECT_GE(report["collective"]["count"], 100);
  EXPECT_TRUE(report["verified"]);
}

TEST_P(Processes, GiveTheSameProductAsThreads) {
  const Scratch scratch;
  for (const char* schedule : {"all-gather-a", "reduce-scatter-a", "all-reduce"}) {
    const std::string flags = fmt::format(
        "dist-gemm --ranks 3 --m 70 --n 53 --k 99 --l 2 --iterations 0 --schedule {}{}", schedule, on(device()));
    ASSERT_EQ(run(scratch, flags + " --output threads").status, 0);
    const Outcome outcome = run(scratch, flags + " --output processes --processes");
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    EXPECT_TRUE(scratch.read("threads") == scratch.read("processes"));
  }
}

TEST_P(RankCommands, PrintTheirTables) {
  const auto rows_of = [&](const std::string& flags, const std::string& prelude = "") {
    const Outcome outcome =
        run(Scratch(), flags + " --json --iterations 1 --warmup-iterations 0" + on(device()), prelude);
    EXPECT_EQ(outcome.status, 0) << outcome.error;
    return outcome.json()["rows"];
  };
  EXPECT_EQ(rows_of("remote atomic-add --dtype i64 --bytes 8K --ranks 3").at(2)["gb_s"].size(), 3);
  EXPECT_GT(rows_of("remote all-load --bytes=4M --ranks 2").at(1)["total_gb_s"], 0);
  EXPECT_EQ(rows_of("remote message --bytes 5000 --link host", "mpirun --allow-run-as-root --oversubscribe -n 2")
                .at(3)["label"],
            "put");
  EXPECT_EQ(rows_of("collective all-gather --bytes 1KiB --ranks 3").at(0)["bytes"], 1024);
  EXPECT_GT(rows_of("collective barrier").at(0)["time_us"], 0);
}

TEST_P(RankCommands, ShowTheOverlap) {
  const Scratch scratch;
  const std::string flags =
      "dist-gemm --schedule all-scatter --m 600 --n 520 --k 64 --iterations 1 --json" + on(device());
  const Outcome outcome = run(scratch, flags);
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  for (const char* key : {"compute_ms", "communication_ms", "unfused_ms"}) EXPECT_GT(outcome.json()[key], 0) << key;
  EXPECT_EQ(outcome.json()[device().is_cuda() ? "fused_ms" : "unfused_ms"], outcome.json()["time_ms"]);

  const Outcome traced = run(scratch, flags + " --strategy specialized --trace trace.json");
  if (!device().is_cuda()) {
    EXPECT_THAT(traced.error, HasSubstr("an unfused call has none"));
    return;
  }
  const nlohmann::json events = nlohmann::json::parse(scratch.read("trace.json"))["traceEvents"];
  EXPECT_EQ(std::ranges::count(events, "X", [](const auto& event) { return event["ph"]; }),
            traced.json()["trace_events"]);
}

TEST(RankCommandErrors, NameTheCause) {
  for (const auto& [flags, words] :
       {std::pair("remote", "pattern is required"),
        {"dist-gemm --schedule all-reduce --strategy pull --device cpu --m 8", "the strategy is pull, but must be"},
        {"dist-gemm --dtype i8 --m 1 --n 1 --k 131072 --device cpu", "could overflow i32"},
        {"remote peek", "pattern is 'peek'"},
        {"remote load --bytes 1X", "--bytes is '1X'"},
        {"remote load --bytes 8", "from 4096"},
        {"collective all-reduce --algorithm one-shot --bytes 1M --device cpu", "one shot over 2 ranks"}}) {
    const Outcome outcome = run(Scratch(), flags);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.error, HasSubstr(words));
  }
  EXPECT_THAT(run(Scratch(), "selftest --ranks 3", "RANK=0 WORLD_SIZE=2").error, HasSubstr("the launcher started 2"));
}

}  // namespace
}  // namespace tileweft::test
