#include "tools/cli/attention/attention_inputs.hpp"
#include "tools/cli/attention/attention_report.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/attention/placed_attention.hpp"
#include "tools/harness/attention/verify_attention.hpp"

namespace tileweft::cli {
namespace {

std::vector<harness::PlacedAttention> place_copies(const harness::AttentionData& data, Device device,
                                                   const AttentionFlags& flags) {
  harness::AttentionStorage storage;
  if (flags.heads_outside && data.spec.is_varlen()) {
    storage.packing = Packing::heads;
  } else if (flags.heads_outside) {
    storage.inputs.layout = storage.o.layout = harness::Layout::heads_outside;
  }
  const int count = copy_count(device, data.spec.bytes(), flags.common);
  std::vector<harness::PlacedAttention> copies;
  while (std::ssize(copies) < count) copies.emplace_back(data, device, storage);
  return copies;
}

}  // namespace

int run_attention(const AttentionFlags& flags) {
  const Device device = choose_devices(flags.common.device, 1).front();
  const Inputs inputs(flags.common.inputs, {"q", "k", "v", "sinks", "cu_seqlens_q", "cu_seqlens_k"});
  const harness::AttentionSpec spec = describe_attention(flags, inputs, device.kind);
  if (flags.common.output) detail::require_writable(*flags.common.output);
  require_memory(Device::cpu(), spec.bytes() * (device.is_cuda() ? 1 : 2));
  require_memory(device, spec.bytes());

  Progress progress;
  progress.show("preparing the data");
  const harness::AttentionData data(spec, {inputs.load("q", spec.dtype), inputs.load("k", spec.dtype),
                                           inputs.load("v", spec.dtype), inputs.load("sinks")});
  std::vector copies = place_copies(data, device, flags);
  progress.show("running");
  const std::optional<double> seconds = measure_copies(copies, data, device, flags.common, progress);
  const std::string kernel = copies.front().kernel();
  copies.clear();  // Verifying needs memory too.
  progress.show("verifying");
  const harness::Verdict verdict = verify(data, {.eps = flags.common.eps});
  if (verdict.passed() && flags.common.output)
    detail::write_safetensors(*flags.common.output, {{"o", data.o.view()}, {"lse", data.lse.view()}});
  progress.show("");

  Report report;
  add_attention(report, "attention", data);
  add_device(report, device);
  report.add("kernel", kernel, {{"kernel", kernel}});
  if (seconds) add_speed(report, *seconds, data.flops(), data.bytes());
  return conclude(report, verdict, flags.common.json);
}

}  // namespace tileweft::cli
