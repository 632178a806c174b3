#include "tools/harness/comm/trace.hpp"

#include <set>

#include "kernels/scheduler/tiling.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using detail::comm::Activity;
using Traces = OnGpu;

std::vector<RankTrace> trace_of(const Trial& trial, int capacity) {
  std::vector<RankTrace> traces;
  const auto body = [&](World& world) {
    const auto all = record_trace(world, [&] { trial.run(world, {world.stream(), {}, 4}); }, capacity);
    if (world.rank() == 1) traces = all;
    trial.run(world);  // This call must not write to the freed trace buffer.
  };
  run_ranks(std::vector(2, Device::cuda()), body, {.heap_bytes = 4U << 20U});
  return traces;
}

TEST_F(Traces, HaveEachTileAndEachStageOfItsTransfer) {
  using enum Activity;
  for (const auto& [sharding, activities] : std::vector<std::pair<Sharding, std::set<Activity>>>{
           {{Schedule::all_gather_k, 2, Strategy::push}, {compute, store, wait, send}},
           {{Schedule::all_reduce, 2, Strategy::two_shot}, {compute, store, wait, sum, receive}},
           {{Schedule::all_scatter, 2, Strategy::fused}, {compute, wait, send, receive}}}) {
    const Trial trial({.m = 512, .n = 1024, .k = 32}, gpu, {}, sharding);
    const std::vector<RankTrace> traces = trace_of(trial, 4096);
    ASSERT_EQ(traces.size(), 2);
    for (const RankTrace& trace : traces) {
      std::set<Activity> seen;
      std::multiset<std::pair<int, int>> tiles;
      for (const detail::comm::TraceEvent& event : trace.events) {
        EXPECT_LE(event.begin, event.end);
        seen.insert(event.activity);
        if (event.activity == compute) tiles.emplace(event.row, event.column);
      }
      EXPECT_EQ(seen, activities);
      EXPECT_EQ(tiles.size(), (sharding.sums() ? 4096 : 2048) / detail::fused_tiling(gpu_tier()).columns);
      EXPECT_EQ(std::set(tiles.begin(), tiles.end()).size(), tiles.size());
    }
    EXPECT_TRUE(trial.is_right());
  }
}

TEST_F(Traces, CountWhatTheyHaveNoRoomFor) {
  const RankTrace trace = trace_of(Trial({.m = 512, .n = 512, .k = 32}, gpu, {}, {Schedule::all_reduce, 2}), 5).at(0);
  EXPECT_EQ(trace.events.size(), 5);
  EXPECT_GT(trace.dropped, 10);
}

}  // namespace
}  // namespace tileweft::test
