#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <map>
#include <sstream>

#include "tools/harness/gemm/gemm_data.hpp"
#include "tools/harness/timing.hpp"

// The shared code of the programs that time a family's choices of kernel, in bf16, beside its cost model's estimates.
// The model's constants are fitted to their output, which is CSV. A summary goes to standard error.

namespace tileweft::harness {

inline constexpr Device gpu = Device::cuda();

struct TimedChoice {
  std::string text;
  double estimate;
  std::function<void(int copy)> enqueue;
};

inline GemmSpec parse_shape(const std::string& text) {
  GemmSpec spec;
  std::istringstream words(text);
  const bool read =
      (words >> spec.m) && words.get() == 'x' && (words >> spec.n) && words.get() == 'x' && (words >> spec.k);
  if (read && words.eof() && std::min({spec.m, spec.n, spec.k}) > 0 && spec.k % 8 == 0) return spec;
  detail::fail(ErrorKind::invalid_argument, "'{}' is not a shape such as 4096x4096x4096, with K a multiple of 8", text);
}

inline void time_choices(const std::string& shape, const std::vector<TimedChoice>& choices, const std::string& chosen,
                         int copies, Stream stream) {
  // Choices whose estimate is more than this many times the least are not timed.
  constexpr double cut_off = 1.5;
  const double least = std::ranges::find(choices, chosen, &TimedChoice::text)->estimate;
  std::map<std::string, double> times;
  for (const auto& [text, estimate, enqueue] : choices) {
    if (estimate > cut_off * least) continue;
    const Sampler sampler(
        {.device = gpu, .stream = stream, .copies = copies, .enqueue = enqueue, .burst_seconds = 1e-3});
    times[text] = 1e6 * std::min(sampler.sample(), sampler.sample());
    fmt::print("{},{},{:.2f},{:.2f}\n", shape, text, estimate, times[text]);
  }
  const auto best = std::ranges::min_element(times, {}, [](const auto& entry) { return entry.second; });
  fmt::print(stderr, "{}: chose {}, {:.1f} us; best {}, {:.1f} us\n", shape, chosen, times[chosen], best->first,
             best->second);
}

/// Returns the program's exit status.
inline int for_each_shape(std::span<char*> arguments,
                          void (*time_shape)(const std::string&, const detail::Queue&)) try {
  detail::require_usable("timing choices", gpu);
  const auto stream = detail::driver::create_stream(gpu.index);
  std::puts("shape,choice,estimate_us,us");
  for (const char* shape : arguments.subspan(1)) time_shape(shape, {gpu, stream.get(), detail::processor_count(gpu)});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", arguments.front(), error.what());
  return 1;
}

}  // namespace tileweft::harness
