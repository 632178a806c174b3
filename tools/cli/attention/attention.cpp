#include "tools/cli/attention/attention_inputs.hpp"
#include "tools/cli/attention/attention_report.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/attention/placed_attention.hpp"
#include "tools/harness/attention/verify_attention.hpp"

namespace tileweft::cli {
namespace {

using harness::AttentionSpec;

struct Run {
  std::string kernel;
  std::optional<double> seconds;
};

/// Leaves the last result in `data`.
Run run_and_time(const harness::AttentionData& data, Device device, const AttentionFlags& flags, Progress& progress) {
  harness::AttentionStorage storage;
  if (flags.heads_outside && data.spec.is_varlen()) {
    storage.packing = Packing::heads;
  } else if (flags.heads_outside) {
    storage.inputs.layout = storage.o.layout = harness::Layout::heads_outside;
  }
  const int count = flags.common.iterations == 0 ? 1 : harness::copies_to_defeat_cache(device, data.spec.bytes());
  std::vector<harness::PlacedAttention> copies;
  while (std::ssize(copies) < count) copies.emplace_back(data, device, storage);
  const harness::PlacedAttention& first = copies.front();
  const detail::Memory workspace = detail::allocate(device, first.workspace_bytes());
  const auto stream = device.is_cuda() ? detail::driver::create_stream(device.index) : nullptr;
  const Launch launch(stream.get(), {workspace.get(), first.workspace_bytes()});

  progress.show("running");
  const harness::Workload workload{.device = device, .stream = stream.get(), .copies = count, .enqueue = [&](int copy) {
                                     copies[copy].run(launch);
                                   }};
  const std::optional<double> seconds =
      measure(workload, {.poison = [&] { first.poison(stream.get()); }}, flags.common, progress);
  first.collect(data, stream.get());
  return {first.kernel(), seconds};
}

}  // namespace

int run_attention(const AttentionFlags& flags) {
  const Device device = choose_devices(flags.common.device, 1).front();
  const Inputs inputs(flags.common.inputs, {"q", "k", "v", "sinks", "cu_seqlens_q", "cu_seqlens_k"});
  const AttentionSpec spec = describe_attention(flags, inputs, device.kind);
  if (flags.common.output) detail::require_writable(*flags.common.output);
  require_memory(Device::cpu(), spec.bytes() * (device.is_cuda() ? 1 : 2));
  require_memory(device, spec.bytes());

  Progress progress;
  progress.show("preparing the data");
  const harness::AttentionData data(spec, {inputs.load("q", spec.dtype), inputs.load("k", spec.dtype),
                                           inputs.load("v", spec.dtype), inputs.load("sinks")});
  const Run run = run_and_time(data, device, flags, progress);
  progress.show("verifying");
  const harness::Verdict verdict = verify(data, {.eps = flags.common.eps});
  if (verdict.passed() && flags.common.output)
    detail::write_safetensors(*flags.common.output, {{"o", data.o.view()}, {"lse", data.lse.view()}});
  progress.show("");

  Report report;
  add_attention(report, "attention", data);
  report.add("device", describe(device), {{"devices", {describe(device)}}});
  report.add("kernel", run.kernel, {{"kernel", run.kernel}});
  if (run.seconds) add_speed(report, *run.seconds, data.flops(), data.bytes());
  return conclude(report, verdict, flags.common.json);
}

}  // namespace tileweft::cli
