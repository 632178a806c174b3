#include <fmt/format.h>

#include <algorithm>

#include "io/safetensors.hpp"
#include "tileweft/checkpoint.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/gemm/w4a16_inputs.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/gemm/verify.hpp"

namespace tileweft::cli {
namespace {

using harness::PlacedW4a16;
using harness::ShardedW4a16;

int list_layers(const Checkpoint& checkpoint, bool as_json) {
  constexpr std::array formats{"gptq", "gptq_v2", "awq", "compressed-tensors", "float-zero"};
  const std::vector<LayerInfo> layers = checkpoint.layers();
  if (layers.empty())
    detail::fail(ErrorKind::file, "--checkpoint has {}",
                 checkpoint.fp8_layers().empty() ? "no quantised layer, and no config that speaks of one"
                                                 : "layers in FP8, but none in 4 bits");
  std::size_t width = 0;
  for (const LayerInfo& layer : layers) width = std::max(width, layer.name.size());
  Report::Json list = Report::Json::array();
  std::string text;
  for (const LayerInfo& layer : layers) {
    const char* format = formats.at(static_cast<std::size_t>(layer.format));
    const std::string facts = fmt::format("N={} K={}, {}, groups of {}{}{}", layer.n, layer.k, format,
                                          layer.group_size < 0 ? layer.k : layer.group_size,
                                          layer.act_order ? ", act-order" : "", layer.has_bias ? ", bias" : "");
    text += fmt::format("{:<{}}  {}\n", layer.name, width, layer.refusal ? "refused: " + *layer.refusal : facts);
    list.push_back(layer.refusal ? Report::Json{{"name", layer.name}, {"refusal", *layer.refusal}}
                                 : Report::Json{{"name", layer.name},
                                                {"format", format},
                                                {"n", layer.n},
                                                {"k", layer.k},
                                                {"group_size", layer.group_size},
                                                {"act_order", layer.act_order},
                                                {"bias", layer.has_bias}});
  }
  fmt::print("{}", as_json ? Report::Json{{"layers", list}}.dump() + "\n" : text);
  return exit_verified;
}

template <class Measure>
double total(const ShardedW4a16& sharded, const Measure& measure) {
  double sum = 0;
  for (const PlacedW4a16& shard : sharded.shards) sum += static_cast<double>(measure(shard));
  return sum;
}

void add_weight(Report& report, const QuantizedWeight& weight, const ShardedW4a16& placed, const W4a16Flags& flags) {
  const double count = harness::element_count(weight.sizes());
  const double bits =
      8 * total(placed, [](const PlacedW4a16& shard) { return shard.weight.bytes(); }) / std::max(count, 1.0);
  report.add("weight", fmt::format("{} groups, packed in {:.3f} bits each", weight.groups(), bits),
             {{"groups", weight.groups()}, {"bits", bits}});
  if (flags.ranks == 1) return;
  const char* split = flags.split == harness::WeightSplit::rows ? "rows" : "columns";
  const Dims local = placed.shards.front().weight.sizes();
  report.add("shards",
             fmt::format("{} by {}, run in turn; the first has N={} K={}", flags.ranks, split, local[-2], local[-1]),
             {{"ranks", flags.ranks}, {"split", split}, {"local_n", local[-2]}, {"local_k", local[-1]}});
}

}  // namespace

int run_w4a16(const W4a16Flags& flags) {
  const CommonFlags& common = flags.gemm.common;
  if (flags.checkpoint && !flags.layer) return list_layers(Checkpoint(*flags.checkpoint), common.json);
  const Device device = choose_devices(common.device, 1).front();
  if (common.output) detail::require_writable(*common.output);

  const W4a16Inputs inputs = load_w4a16(flags, device);
  const harness::GemmData& data = inputs.data;
  Progress progress;
  progress.show("packing");
  const ShardedW4a16 placed(data, inputs.weight, device, flags.ranks, flags.split);
  const double bytes = total(placed, std::mem_fn(&PlacedW4a16::bytes));
  std::vector copies{placed};
  while (std::ssize(copies) < copy_count(device, bytes, common))
    copies.emplace_back(data, inputs.weight, device, flags.ranks, flags.split);
  progress.show("running");
  const std::optional<double> seconds = measure_copies(copies, data, device, common, progress);
  progress.show("verifying");
  const harness::Verdict verdict = verify(data, {}, {.eps = common.eps});
  if (verdict.passed() && common.output) detail::write_safetensors(*common.output, {{"y", data.d.view()}});
  progress.show("");

  Report report;
  add_product(report, "w4a16", data.spec);
  add_device(report, device);
  add_weight(report, inputs.weight, placed, flags);
  const std::string kernel = placed.shards.front().kernel();
  report.add("kernel", kernel, {{"kernel", kernel}});
  if (seconds) add_speed(report, *seconds, data.spec.flops(), bytes);
  return conclude(report, verdict, common.json);
}

}  // namespace tileweft::cli
