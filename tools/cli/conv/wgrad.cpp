#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdio>

#include "conv/plan.hpp"
#include "runtime/text.hpp"
#include "tools/cli/conv/wgrad_inputs.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/measure.hpp"

namespace tileweft::cli {
namespace {

using harness::WgradData;
using harness::WgradSpec;

struct WgradRun {
  WgradSpec spec;
  std::string kernel;
  int slices;
  double bytes;
  std::optional<double> seconds;
  harness::Verdict verdict;
};

void require_room(const WgradSpec& spec, Device device) {
  using harness::element_count;
  const double bytes = 2 * (element_count(spec.x) + element_count(spec.dy())) + 8 * element_count(spec.dw);
  require_memory(Device::cpu(), device.is_cuda() ? bytes : 2 * bytes);
  require_memory(device, bytes);
}

WgradRun run_one(const WgradFlags& flags, Device device) {
  const Inputs inputs(flags.common.inputs, {"x", "dy", "c"});
  const WgradSpec spec = describe_wgrad(flags, inputs, device.kind);
  require_room(spec, device);
  const std::string saved = fmt::format("wgrad-{}-{}-stride{}x{}.safetensors", fmt::join(spec.x, "x"),
                                        fmt::join(spec.dw, "x"), spec.options.stride.height, spec.options.stride.width);
  if (flags.save_workspace) detail::require_writable(saved);
  if (flags.common.output) detail::require_writable(*flags.common.output);

  Progress progress;
  progress.show("preparing the data");
  const WgradData host(spec, inputs.load("x", spec.dtype), inputs.load("dy", spec.dtype), inputs.load("c"));
  const WgradData placed(host, device);
  const auto [kernel, slices] =
      detail::conv::wgrad_kernel_for(placed.x.view(), placed.dy.view(), placed.dw.view(), placed.options());
  std::vector copies{placed};
  while (std::ssize(copies) < copy_count(device, host.bytes(), flags.common)) copies.emplace_back(host, device);
  const std::optional<double> seconds = measure_copies(copies, host, device, flags.common, progress);
  progress.show("verifying");
  const harness::Verdict verdict = verify(host, {.eps = flags.common.eps});

  std::map<std::string, ConstTensor> tensors{{"dw", host.dw.view()}};
  if (verdict.passed() && flags.common.output) detail::write_safetensors(*flags.common.output, tensors);
  tensors.insert({{"x", host.x.view()}, {"dy", host.dy.view()}});
  if (host.c) tensors.emplace("c", host.c->view());
  if (flags.save_workspace) detail::write_safetensors(saved, tensors);
  return {spec, kernel, slices, host.bytes(), seconds, verdict};
}

std::string csv_cell(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  std::string quoted;
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return '"' + quoted + '"';
}

int run_benchmark(const WgradFlags& flags, Device device) {
  const std::vector<WgradFlags> runs = benchmark_runs(flags);
  int status = exit_verified;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const WgradRun run = run_one(runs[i], device);
    const WgradSpec& spec = run.spec;
    if (i == 0) std::puts("tag,layer,n,h,w,c,k,r,s,stride,split_k_slices,time_ms,tflops,verified");
    const std::string speed =
        run.seconds ? fmt::format("{:.5f},{:.2f}", *run.seconds * 1e3, spec.flops() / *run.seconds / 1e12) : ",";
    fmt::print("{},{},{},{},{},{},{},{},{},{}\n", csv_cell(flags.tag), i % benchmark_layers + 1, fmt::join(spec.x, ","),
               spec.dw[0], spec.dw[1], spec.dw[2], spec.options.stride.height, run.slices, speed, run.verdict.passed());
    std::fflush(stdout);
    if (run.verdict.passed()) continue;
    fmt::print(stderr, "tileweft: the result is wrong: {}\n", run.verdict.first_wrong);
    status = exit_failed;
  }
  return status;
}

}  // namespace

int run_wgrad(const WgradFlags& flags) {
  using detail::name_of;
  using detail::shape_text;
  const Device device = choose_devices(flags.common.device, 1).front();
  if (flags.benchmark) return run_benchmark(flags, device);
  const WgradRun run = run_one(flags, device);
  const WgradSpec& spec = run.spec;
  const auto list = [](const Dims& sizes) { return std::vector(sizes.begin(), sizes.end()); };

  Report report;
  report.add("wgrad",
             fmt::format("x {}, dy {} -> dw {}, {} -> {}, alpha={} beta={}", shape_text(spec.x), shape_text(spec.dy()),
                         shape_text(spec.dw), name_of(spec.dtype), name_of(spec.out_dtype), spec.options.alpha,
                         spec.options.beta),
             {{"command", "wgrad"},
              {"x", list(spec.x)},
              {"dy", list(spec.dy())},
              {"dw", list(spec.dw)},
              {"dtype", name_of(spec.dtype)},
              {"out_dtype", name_of(spec.out_dtype)},
              {"alpha", spec.options.alpha},
              {"beta", spec.options.beta}});
  if (!flags.tag.empty()) report.add("tag", flags.tag, {{"tag", flags.tag}});
  add_device(report, device);
  report.add("kernel", fmt::format("{}, in {} slices", run.kernel, run.slices),
             {{"kernel", run.kernel}, {"split_k_slices", run.slices}});
  if (run.seconds) add_speed(report, *run.seconds, spec.flops(), run.bytes);
  return conclude(report, run.verdict, flags.common.json);
}

}  // namespace tileweft::cli
