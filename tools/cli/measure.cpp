#include "tools/cli/measure.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "runtime/text.hpp"
#include "tools/cli/devices.hpp"

namespace tileweft::cli {

int copy_count(Device device, double bytes, const CommonFlags& flags) {
  return flags.iterations == 0 ? 1 : harness::copies_to_defeat_cache(device, bytes);
}

std::optional<double> measure(const harness::Workload& workload, const std::function<void()>& poison,
                              const CommonFlags& flags, Progress& progress) {
  const std::vector<double> seconds = measure_in_turn({&workload, 1}, poison, flags, progress);
  return seconds.empty() ? std::nullopt : std::optional(seconds.front());
}

std::vector<double> measure_in_turn(std::span<const harness::Workload> workloads, const std::function<void()>& poison,
                                    const CommonFlags& flags, Progress& progress) {
  const harness::Workload& first = workloads.front();
  if (flags.iterations == 0) {
    first.enqueue(0);
    return {};
  }
  const std::vector<harness::Sampler> samplers(workloads.begin(), workloads.end());
  std::vector<std::vector<double>> samples(samplers.size());
  for (int round = -flags.warmup_iterations; round < flags.iterations; ++round) {
    if (round >= 0 && (first.world == nullptr || first.world->rank() == 0))
      progress.show(fmt::format("timing: sample {} of {}", round + 1, flags.iterations));
    for (std::size_t i = samplers.size(); i-- > 0;) {
      if (i == 0 && round + 1 == flags.iterations) poison();
      if (const double seconds = samplers[i].sample(); round >= 0) samples[i].push_back(seconds);
      if (first.world != nullptr) first.world->check();
    }
  }
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), harness::median);
  return medians;
}

void add_product(Report& report, const char* command, const harness::GemmSpec& spec) {
  using detail::name_of;
  const std::int64_t batches = spec.batches.value_or(1);
  report.add(command,
             fmt::format("M={} N={} K={} L={}, {} -> {}, alpha={} beta={}", spec.m, spec.n, spec.k, batches,
                         name_of(spec.dtype), name_of(spec.out_dtype), spec.alpha, spec.beta),
             {{"command", command},
              {"m", spec.m},
              {"n", spec.n},
              {"k", spec.k},
              {"l", batches},
              {"dtype", name_of(spec.dtype)},
              {"out_dtype", name_of(spec.out_dtype)},
              {"alpha", spec.alpha},
              {"beta", spec.beta}});
  if (spec.activation == Activation::none) return;
  const char* activation = activation_names.at(static_cast<std::size_t>(spec.activation));
  report.add("activation", activation, {{"activation", activation}});
}

void add_device(Report& report, Device device) {
  report.add("device", describe(device), {{"devices", {describe(device)}}});
}

void add_speed(Report& report, double seconds, double flops, double bytes, std::optional<int> ranks) {
  const double tflops = flops / seconds / 1e12;
  const double gigabytes = bytes / seconds / 1e9;
  const double per_rank = tflops / ranks.value_or(1);
  const auto rate = [](double value) {
    return value < 1 ? fmt::format("{:.1f} GFLOP/s", value * 1e3) : fmt::format("{:.1f} TFLOP/s", value);
  };
  report.add("time", fmt::format("{:.4f} ms", seconds * 1e3), {{"time_ms", seconds * 1e3}});
  Report::Json facts{{"tflops", tflops}, {"gb_s", gigabytes}};
  if (ranks) facts["tflops_per_rank"] = per_rank;
  report.add(
      "speed",
      fmt::format("{}{}, {:.1f} GB/s", rate(tflops), ranks ? " in all, " + rate(per_rank) + " a rank" : "", gigabytes),
      facts);
}

int conclude(Report& report, const harness::Verdict& verdict, bool as_json) {
  report.add(verdict.passed() ? "verified" : "MISMATCH", verdict.text(),
             {{"verified", verdict.passed()},
              {"outputs", verdict.outputs},
              {"checked", verdict.checked},
              {"wrong", verdict.wrong}});
  report.print(as_json);
  if (verdict.passed()) return exit_verified;
  fmt::print(stderr, "tileweft: the result is wrong: {}\n", verdict.first_wrong);
  return exit_failed;
}

}  // namespace tileweft::cli
