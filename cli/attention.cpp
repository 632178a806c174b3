#include <fmt/format.h>

#include <algorithm>

#include "cli/attention_inputs.hpp"
#include "cli/devices.hpp"
#include "cli/measure.hpp"
#include "harness/placed_attention.hpp"
#include "harness/verify_attention.hpp"
#include "runtime/text.hpp"

namespace tileweft::cli {
namespace {

using detail::name_of;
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

std::vector<std::int64_t> lengths_of(const AttentionSpec::Side& side) {
  std::vector<std::int64_t> lengths;
  for (std::size_t i = 1; i < side.starts.size(); ++i) lengths.push_back(side.starts[i] - side.starts[i - 1]);
  return lengths;
}

void add_problem(Report& report, const AttentionSpec& spec) {
  const auto length_text = [&](const AttentionSpec::Side& side) {
    const std::vector<std::int64_t> lengths = lengths_of(side);
    return lengths.empty() ? std::to_string(side.length)
                           : fmt::format("{}..{}", std::ranges::min(lengths), std::ranges::max(lengths));
  };
  const auto length_fact = [&](const AttentionSpec::Side& side) {
    return spec.is_varlen() ? Report::Json(lengths_of(side)) : Report::Json(side.length);
  };
  report.add("attention",
             fmt::format("B={} Hq={} Hkv={} Sq={} Skv={} Dqk={} Dvo={}, {} -> {}", spec.batch, spec.queries.heads,
                         spec.keys.heads, length_text(spec.queries), length_text(spec.keys), spec.qk_size, spec.vo_size,
                         name_of(spec.dtype), name_of(spec.out_dtype)),
             {{"command", "attention"},
              {"batch", spec.batch},
              {"num_heads_q", spec.queries.heads},
              {"num_heads_kv", spec.keys.heads},
              {"seq_len_qo", length_fact(spec.queries)},
              {"seq_len_kv", length_fact(spec.keys)},
              {"head_size_qk", spec.qk_size},
              {"head_size_vo", spec.vo_size},
              {"dtype", name_of(spec.dtype)},
              {"out_dtype", name_of(spec.out_dtype)}});
}

void add_options(Report& report, const harness::AttentionData& data) {
  const AttentionOptions& options = data.spec.options;
  const float scale = data.problem().scale;
  const char* anchor = options.anchor == Anchor::top_left ? "top-left" : "bottom-right";
  const auto [left, right] = options.window;
  for (const auto& [scheduler, value] : scheduler_names()) {
    if (value != options.scheduler) continue;
    report.add("options",
               fmt::format("causal={} window={},{} anchor={} scale={:.6g} softcap={} sinks={} scheduler={}",
                           options.causal, left, right, anchor, scale, options.softcap, data.spec.has_sinks, scheduler),
               {{"is_causal", options.causal},
                {"window", {left, right}},
                {"anchor", anchor},
                {"scale", scale},
                {"softcap", options.softcap},
                {"sinks", data.spec.has_sinks},
                {"scheduler", scheduler}});
  }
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
  add_problem(report, spec);
  add_options(report, data);
  report.add("device", describe(device), {{"devices", {describe(device)}}});
  report.add("kernel", run.kernel, {{"kernel", run.kernel}});
  if (run.seconds) add_speed(report, *run.seconds, data.flops(), data.bytes());
  return conclude(report, verdict, flags.common.json);
}

}  // namespace tileweft::cli
