#include "tools/harness/comm/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <limits>
#include <set>

#include "comm/heap/host_meeting.hpp"
#include "runtime/driver/sharing.hpp"
#include "tools/harness/timing.hpp"

namespace tileweft::harness {
namespace {

using detail::comm::TraceEvent;

struct Summary {
  int count;
  std::uint64_t start;
  detail::driver::GpuName clock;
};

/// Returns the count of events, kept or not.
int record_own(World& world, const std::function<void()>& enqueue, std::vector<TraceEvent>& events) {
  detail::comm::WorldState& state = detail::comm::WorldState::of(world);
  const std::size_t bytes = events.size() * sizeof(TraceEvent);
  const detail::Memory room = detail::driver::allocate_zeroed(state.device.index, bytes + sizeof(int));
  meet_hosts(world);
  state.trace = {reinterpret_cast<TraceEvent*>(room.get()), reinterpret_cast<int*>(room.get() + bytes),
                 static_cast<int>(events.size())};
  const std::unique_ptr<detail::comm::Trace, void (*)(detail::comm::Trace*)> ending(
      &state.trace, [](detail::comm::Trace* trace) { *trace = {}; });
  enqueue();
  world.synchronize();
  int count = 0;
  detail::copy_and_wait(state.device, &count, state.trace.count, sizeof count, world.stream());
  events.resize(std::min(count, state.trace.capacity));
  detail::copy_and_wait(state.device, events.data(), room.get(), events.size() * sizeof(TraceEvent), world.stream());
  meet_hosts(world);  // Freeing waits for the whole GPU.
  return count;
}

}  // namespace

std::vector<RankTrace> record_trace(World& world, const std::function<void()>& enqueue, int capacity) {
  const detail::comm::WorldState& state = detail::comm::WorldState::of(world);
  std::vector<TraceEvent> own(capacity);
  Summary summary{record_own(world, enqueue, own), std::numeric_limits<std::uint64_t>::max(),
                  detail::driver::gpu_name(state.device.index)};
  for (const TraceEvent& event : own) summary.start = std::min(summary.start, event.begin);
  const std::vector<Summary> summaries = gather_on_host(state, summary);

  std::uint64_t start = summary.start;
  for (const Summary& other : summaries) start = other.clock == summary.clock ? std::min(start, other.start) : start;
  for (TraceEvent& event : own) std::tie(event.begin, event.end) = std::pair(event.begin - start, event.end - start);
  own.resize(std::min(std::ranges::max(summaries, {}, &Summary::count).count, capacity));
  std::vector<TraceEvent> all(own.size() * world.size());
  meet_on_host(state, std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)));

  std::vector<RankTrace> ranks;
  for (const Summary& each : summaries) {
    const std::span kept = std::span(all).subspan(ranks.size() * own.size(), std::min(each.count, capacity));
    ranks.push_back({{kept.begin(), kept.end()}, std::max(each.count - capacity, 0)});
  }
  return ranks;
}

std::string trace_json(std::span<const RankTrace> ranks) {
  constexpr std::array names{"compute", "store", "wait", "send", "sum", "receive"};
  constexpr int most_warps = 32;
  std::string text;
  const auto out = std::back_inserter(text);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    // Perfetto keeps 0 for the system.
    const std::size_t process = rank + 1;
    fmt::format_to(out, R"({}{{"ph":"M","name":"process_name","pid":{},"args":{{"name":"rank {}"}}}})",
                   rank == 0 ? "" : ",\n", process, rank);
    std::set<int> threads;
    for (const TraceEvent& event : ranks[rank].events) {
      const int thread = event.block * most_warps + event.warp + 1;
      if (threads.insert(thread).second) {
        fmt::format_to(out,
                       ",\n"
                       R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"block {} warp {}"}}}})",
                       process, thread, event.block, event.warp);
      }
      fmt::format_to(
          out,
          ",\n"
          R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"row":{},"column":{}}}}})",
          names.at(static_cast<std::size_t>(event.activity)), process, thread, static_cast<double>(event.begin) / 1e3,
          static_cast<double>(event.end - event.begin) / 1e3, event.row, event.column);
    }
  }
  return "{\"traceEvents\":[\n" + text + "\n]}\n";
}

}  // namespace tileweft::harness
