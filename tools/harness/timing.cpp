#include "tools/harness/timing.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <span>
#include <utility>

#include "comm/heap/host_meeting.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/driver/driver.hpp"
#include "tileweft/collectives.hpp"

namespace tileweft::harness {

int copies_to_defeat_cache(Device device, double bytes) {
  if (!device.is_cuda()) return 1;
  const auto cache = static_cast<double>(detail::driver::gpu_info(device.index).l2_bytes);
  return static_cast<int>(std::min(std::floor(2 * cache / std::max(bytes, 1.0)) + 1, 128.0));
}

Sampler::Sampler(Workload workload) : workload_(std::move(workload)) {
  const auto calls = [enqueue = workload_.enqueue, copies = workload_.copies](int count) {
    return [=] {
      for (int call = 0; call < count; ++call) enqueue(call % copies);
    };
  };
  // Across ranks, starting one also means waking threads.
  const double burst_seconds = workload_.burst_seconds * (workload_.world == nullptr ? 1 : 7);
  static_cast<void>(time(calls(1), 1));
  const double round_seconds = std::max(time(calls(workload_.copies), 1).back(), 1e-6 * workload_.copies);
  calls_ = workload_.copies * static_cast<int>(std::ceil(burst_seconds / round_seconds));
  burst_ = calls(calls_);
  if (workload_.device.is_cuda()) burst_ = detail::driver::capture(workload_.device.index, workload_.stream, burst_);
}

std::vector<double> Sampler::time(const std::function<void()>& enqueue, int calls) const {
  using Clock = std::chrono::steady_clock;
  struct Interval {
    Clock::time_point start;
    Clock::time_point end;
  };

  const bool is_over_nccl = workload_.world != nullptr && workload_.world->transport() == Transport::nccl;
  if (is_over_nccl) {
    // Its hosts leave a meeting milliseconds apart.
    barrier(*workload_.world, {}, workload_.stream);
    workload_.world->synchronize(workload_.stream);
  } else if (workload_.world != nullptr) {
    meet_hosts(*workload_.world);
  }
  Interval own{.start = Clock::now(), .end = {}};
  enqueue();
  if (workload_.device.is_cuda()) detail::driver::synchronize(workload_.device.index, workload_.stream);
  own.end = Clock::now();
  if (is_over_nccl) own = {{}, Clock::time_point(own.end - own.start)};  // Machines share no clock.

  std::vector all = workload_.world == nullptr ? std::vector{own}
                                               : gather_on_host(detail::comm::WorldState::of(*workload_.world), own);
  all.push_back({std::ranges::min(all, {}, &Interval::start).start, std::ranges::max(all, {}, &Interval::end).end});
  std::vector<double> seconds;
  seconds.reserve(all.size());
  for (const auto& [start, end] : all) seconds.push_back(std::chrono::duration<double>(end - start).count() / calls);
  return seconds;
}

void meet_hosts(const World& world) { meet_on_host(detail::comm::WorldState::of(world)); }

std::vector<double> median_seconds(const Workload& workload, Repeats repeats) {
  if (repeats.samples == 0) return {};
  const Sampler sampler(workload);
  for (int sample = 0; sample < repeats.warmups; ++sample) static_cast<void>(sampler.sample());
  std::vector<std::vector<double>> samples;
  for (int sample = 0; sample < repeats.samples; ++sample) {
    const std::vector<double> each = sampler.sample_each();
    samples.resize(each.size());
    for (std::size_t i = 0; i < each.size(); ++i) samples[i].push_back(each[i]);
  }
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values.at((values.size() - 1) / 2) + values.at(values.size() / 2)) / 2;
}

}  // namespace tileweft::harness
