#pragma once

#include <functional>
#include <vector>

#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"
#include "tileweft/world.hpp"

namespace tileweft::harness {

/// How many copies of a problem's tensors it takes for none to be still in L2 when its turn comes again. It stops at
/// 128, which falls short for problems of under a megabyte.
int copies_to_defeat_cache(Device device, double bytes);

/// What one rank, or a lone device, is to repeat.
struct Workload {
  Device device;
  Stream stream = nullptr;
  int copies = 1;
  std::function<void(int copy)> enqueue = nullptr;
  World* world = nullptr;  ///< Set across ranks, which must then take their samples together.
  /// Long enough that starting a burst costs under 1%.
  double burst_seconds = 3e-3;
};

/// Times bursts of a few milliseconds. On a GPU, a burst is one replay of a graph whose calls rotate over the copies.
/// Across ranks, it lasts from the first rank's start to the last one's end.
class Sampler {
 public:
  explicit Sampler(Workload workload);

  /// Seconds for one call.
  [[nodiscard]] double sample() const { return sample_each().back(); }
  /// The same for each rank by itself, and then for all.
  [[nodiscard]] std::vector<double> sample_each() const { return time(burst_, calls_); }

 private:
  [[nodiscard]] std::vector<double> time(const std::function<void()>& enqueue, int calls) const;

  Workload workload_;
  int calls_ = 0;
  std::function<void()> burst_;
};

/// Waits until the host of every rank has come here.
void meet_hosts(const World& world);

struct Repeats {
  int samples = 0;  ///< With none, nothing is timed.
  int warmups = 0;
};

/// The medians of `Sampler::sample_each`, or nothing.
std::vector<double> median_seconds(const Workload& workload, Repeats repeats);

double median(std::vector<double> values);

}  // namespace tileweft::harness
