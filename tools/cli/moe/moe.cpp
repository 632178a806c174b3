#include <fmt/format.h>

#include <set>

#include "runtime/fail.hpp"
#include "runtime/text.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/moe/placed_experts.hpp"

namespace tileweft::cli {
namespace {

using harness::ExpertsSpec;
using harness::PlacedExperts;

/// On a GPU the defaults are Qwen3-30B-A3B's layer.
ExpertsSpec describe_moe(const MoeFlags& flags, Device device) {
  const bool is_gpu = device.is_cuda();
  ExpertsSpec spec{.tokens = flags.tokens.value_or(128),
                   .hidden = flags.hidden.value_or(is_gpu ? 2048 : 256),
                   .intermediate = flags.intermediate.value_or(is_gpu ? 768 : 128),
                   .experts = flags.experts.value_or(is_gpu ? 128 : 8),
                   .dtype = flags.common.dtype.value_or(DType::bf16),
                   .has_biases = flags.gpt_oss,
                   .skew = flags.skew,
                   .seed = static_cast<std::uint64_t>(flags.common.seed)};
  spec.top_k = flags.top_k.value_or(std::min(is_gpu ? 8 : 2, spec.experts));
  if (spec.top_k > spec.experts)
    detail::fail(ErrorKind::invalid_argument, "--top-k is {}, but there are {} experts", spec.top_k, spec.experts);
  if (spec.dtype == DType::f32) detail::fail(ErrorKind::wrong_type, "--dtype is f32, but must be f16 or bf16");
  if (flags.gpt_oss) spec.options = {.limit = 7, .gate_scale = 1.702F, .up_offset = 1};
  if (flags.mxfp4 || flags.group_size)
    spec.quantized = {.group_size = flags.group_size.value_or(32), .is_e2m1 = flags.mxfp4};
  if (flags.gpt_oss || spec.quantized) spec.options.gating = Gating::interleaved;
  return spec;
}

double experts_touched(const PlacedExperts& layer) {
  std::vector<int> ids(layer.spec.tokens * layer.spec.top_k);
  layer.ids.copy_to({ids.data(), DType::i32, Device::cpu(), layer.ids.view().sizes});
  return static_cast<double>(std::set(ids.begin(), ids.end()).size());
}

}  // namespace

int run_moe(const MoeFlags& flags) {
  using harness::element_count;
  const Device device = choose_devices(flags.common.device, 1).front();
  const ExpertsSpec spec = describe_moe(flags, device);
  const double expert_weights = element_count({3, spec.hidden, spec.intermediate});
  const double all_bytes = 2 * expert_weights * spec.experts +
                           2 * element_count({spec.tokens, spec.top_k + 2, spec.hidden + 3 * spec.intermediate}) +
                           8 * element_count({spec.tokens, spec.experts});
  require_memory(Device::cpu(), 4 * all_bytes);
  require_memory(device, all_bytes);

  Progress progress;
  progress.show("preparing the data");
  std::vector<PlacedExperts> copies;
  copies.emplace_back(spec, device);
  const double weight_bytes = spec.quantized ? 0.5 + 2.0 / static_cast<double>(spec.quantized->group_size) : 2;
  const double bytes =
      experts_touched(copies[0]) * expert_weights * weight_bytes + 4 * element_count({spec.tokens, spec.hidden});
  // Other tokens choose other experts, so the copies share their weights.
  const int count = std::min(copy_count(device, bytes, flags.common), spec.experts);
  for (int copy = 1; copy < count; ++copy) copies.push_back(copies[0].with_other_routes(copy));

  const PlacedExperts& first = copies[0];
  const std::size_t workspace_bytes =
      experts_workspace_bytes(first.x.view(), first.routes(), first.expert_weights(), first.y.view(), first.options());
  const auto stream = device.is_cuda() ? detail::driver::create_stream(device.index) : nullptr;
  const detail::Memory workspace = detail::allocate(device, workspace_bytes);
  const auto enqueue = [&](int copy) {
    copies[copy].route({stream.get()});
    copies[copy].run({stream.get(), {workspace.get(), workspace_bytes}});
  };
  const std::optional<double> seconds = measure(
      {device, stream.get(), std::max(count, 1), enqueue}, [&] { first.y.poison(stream.get()); }, flags.common,
      progress);
  if (stream) detail::driver::synchronize(device.index, stream.get());
  progress.show("verifying");
  const harness::Verdict verdict = first.verify();
  progress.show("");

  std::string_view weights = detail::name_of(spec.dtype);
  if (spec.quantized) weights = flags.mxfp4 ? "mxfp4" : "int4";
  Report report;
  report.add("moe",
             fmt::format("{} tokens of {}, top {} of {} experts of {}, {} with {} weights", spec.tokens, spec.hidden,
                         spec.top_k, spec.experts, spec.intermediate, detail::name_of(spec.dtype), weights),
             {{"command", "moe"},
              {"tokens", spec.tokens},
              {"hidden", spec.hidden},
              {"intermediate", spec.intermediate},
              {"experts", spec.experts},
              {"top_k", spec.top_k},
              {"dtype", detail::name_of(spec.dtype)},
              {"weights", weights}});
  add_device(report, device);
  if (seconds) add_speed(report, *seconds, 2 * expert_weights * element_count({spec.tokens, spec.top_k}), bytes);
  return conclude(report, verdict, flags.common.json);
}

}  // namespace tileweft::cli
