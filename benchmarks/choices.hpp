#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <map>
#include <sstream>
#include <thread>

#include "copy/copy.hpp"
#include "tools/harness/gemm/gemm_data.hpp"
#include "tools/harness/timing.hpp"

// The shared code of the programs that time a family's choices of kernel, in bf16, beside its cost model's estimates.
// Calls are spaced by another kernel, as they are in a model. The model's constants are fitted to their output, which
// is CSV. A summary goes to standard error.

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

/// Random bf16 on the GPU, from which operands are cut. Making each anew would take longer than timing it.
class RandomPool {
 public:
  RandomPool() {
    const Array numbers = random_array(DType::bf16, {chunk_bytes / 2}, Values::normal, 0);
    for (std::int64_t at = 0; at < bytes; at += chunk_bytes)
      detail::copy_and_wait(gpu, memory_.get() + at, numbers.view().data, chunk_bytes, nullptr);
  }

  /// Starts again from the beginning.
  void clear() { used_ = 0; }

  std::byte* take(std::int64_t count) {
    if (count > bytes - used_) detail::fail(ErrorKind::invalid_argument, "the operands must fit in {} bytes", bytes);
    return memory_.get() + std::exchange(used_, used_ + detail::round_up(count, 512));
  }

  detail::Matrix matrix(std::int64_t rows, std::int64_t columns) {
    return {take(2 * rows * columns), DType::bf16, 1, rows, columns, 0, columns, 1};
  }

 private:
  static constexpr std::int64_t chunk_bytes = 32 << 20;
  static constexpr std::int64_t bytes = 64 * chunk_bytes;

  detail::Memory memory_ = detail::allocate(gpu, bytes);
  std::int64_t used_ = 0;
};

/// Samples `enqueue`, with a small kernel after each call that PDL cannot overlap.
inline Sampler spaced_sampler(const std::function<void(int copy)>& enqueue, int copies, const detail::Queue& queue) {
  static const Array& small = *new Array(gpu, DType::bf16, {2, 4096});  // Never freed: CUDA may shut down first.
  const auto spaced = [enqueue, queue, rows = detail::as_matrix(small.view())](int copy) {
    enqueue(copy);
    copy_matrix(queue, rows.row_slice({0, 1}), rows.row_slice({1, 2}));
  };
  return Sampler({.device = gpu, .stream = queue.stream, .copies = copies, .enqueue = spaced, .burst_seconds = 1e-3});
}

inline void time_choices(const std::string& shape, std::vector<TimedChoice> choices, const std::string& chosen,
                         int copies, const detail::Queue& queue) {
  // Only the choices with the least estimates are timed.
  constexpr double cut_off = 1.5;
  constexpr std::size_t most = 64;
  constexpr int rounds = 3;
  std::ranges::sort(choices, {}, &TimedChoice::estimate);
  const double least = std::ranges::find(choices, chosen, &TimedChoice::text)->estimate;
  std::vector<std::pair<const TimedChoice*, Sampler>> samplers;
  for (const TimedChoice& choice : choices) {
    if (choice.text == chosen || (choice.estimate <= cut_off * least && samplers.size() < most))
      samplers.emplace_back(&choice, spaced_sampler(choice.enqueue, copies, queue));
  }
  const Sampler spacer = spaced_sampler([](int /*copy*/) {}, 1, queue);
  const double spacer_seconds = std::min(spacer.sample(), spacer.sample());
  std::map<std::string, double> times;
  for (int round = 0; round < rounds; ++round) {
    for (const auto& [choice, sampler] : samplers) {
      // Without a rest, the GPU would reach its power limit and slow down.
      std::this_thread::sleep_for(std::chrono::milliseconds(least > 30 ? 2 : 0));
      const double time = 1e6 * (sampler.sample() - spacer_seconds);
      times[choice->text] = round == 0 ? time : std::min(times[choice->text], time);
    }
  }
  for (const auto& [choice, sampler] : samplers)
    fmt::print("{},{},{:.2f},{:.2f}\n", shape, choice->text, choice->estimate, times[choice->text]);
  const auto best = std::ranges::min_element(times, {}, [](const auto& entry) { return entry.second; });
  fmt::print(stderr, "{}: chose {}, {:.1f} us; best {}, {:.1f} us\n", shape, chosen, times[chosen], best->first,
             best->second);
}

/// Returns the program's exit status.
inline int for_each_shape(std::span<char*> arguments,
                          void (*time_shape)(const std::string&, const detail::Queue&, RandomPool&)) try {
  detail::require_usable("timing choices", gpu);
  const auto stream = detail::driver::create_stream(gpu.index);
  std::puts("shape,choice,estimate_us,us");
  RandomPool pool;
  for (const char* shape : arguments.subspan(1)) {
    pool.clear();
    time_shape(shape, {gpu, stream.get(), detail::processor_count(gpu)}, pool);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", arguments.front(), error.what());
  return 1;
}

}  // namespace tileweft::harness
