#include "tools/cli/conv/wgrad_inputs.hpp"

#include <algorithm>

namespace tileweft::cli {
namespace {

using detail::fail;

struct Layer {
  int side;
  int channels;
  int filters;
  int filter_side;
  int stride;
};

/// The distinct layers of ResNet-50 after its stem.
constexpr std::array<Layer, benchmark_layers> resnet50{
    {{56, 64, 256, 1, 1},   {56, 64, 64, 1, 1},     {56, 64, 64, 3, 1},    {56, 256, 64, 1, 1},   {56, 256, 512, 1, 2},
     {56, 256, 128, 1, 1},  {56, 128, 128, 3, 2},   {28, 128, 512, 1, 1},  {28, 512, 128, 1, 1},  {28, 128, 128, 3, 1},
     {28, 512, 1024, 1, 2}, {28, 512, 256, 1, 1},   {28, 256, 256, 3, 2},  {14, 256, 1024, 1, 1}, {14, 1024, 256, 1, 1},
     {14, 256, 256, 3, 1},  {14, 1024, 2048, 1, 2}, {14, 1024, 512, 1, 1}, {14, 512, 512, 3, 2},  {7, 512, 2048, 1, 1},
     {7, 2048, 512, 1, 1},  {7, 512, 512, 3, 1}}};

}  // namespace

harness::WgradSpec describe_wgrad(const WgradFlags& flags, const Inputs& inputs, DeviceKind kind) {
  const auto size = [&](int i) { return Size(wgrad_size_names.at(i), flags.sizes.at(i)); };
  auto [n, h, w, c, k, r, s] = std::array{size(0), size(1), size(2), size(3), size(4), size(5), size(6)};
  inputs.learn("x", "have 4 dimensions", {&n, &h, &w, &c});
  inputs.learn("dy", "have 4 dimensions", {&n, nullptr, nullptr, &k});
  inputs.learn("c", "have 4 dimensions", {&k, &r, &s, nullptr});

  const std::int64_t channels = kind == DeviceKind::cuda ? 256 : 32;
  const Dims x{n.value_or(kind == DeviceKind::cuda ? 128 : 4), h.value_or(32), w.value_or(32), c.value_or(channels)};
  const Dims dw{k.value_or(channels), r.value_or(3), s.value_or(3), x[3] / flags.options.groups};
  WgradOptions options = flags.options;
  options.padding = flags.padding.value_or(HeightWidth{dw[1] / 2, dw[2] / 2});
  options.beta = flags.beta.value_or(inputs.find("c") ? 1 : 0);
  const DType dtype = inputs.operand_type(flags.common.dtype, {"x", "dy"});
  return {.x = x,
          .dw = dw,
          .options = options,
          .dtype = dtype,
          .out_dtype = flags.common.out_dtype.value_or(dtype),
          .values = flags.common.eps == 0.0 ? harness::Values::integers : harness::Values::normal,
          .seed = static_cast<std::uint64_t>(flags.common.seed)};
}

std::vector<WgradFlags> benchmark_runs(const WgradFlags& flags) {
  const bool has_sizes =
      std::any_of(flags.sizes.begin() + 1, flags.sizes.end(), [](const auto& size) { return size.has_value(); });
  const bool has_stride = flags.options.stride.height > 1 || flags.options.stride.width > 1;
  if (has_sizes || has_stride || !flags.common.inputs.empty() || flags.common.output || flags.common.json) {
    fail(ErrorKind::invalid_argument,
         "--benchmark has its own layers and prints CSV, so it takes no --stride, --input, --output, --json, or size "
         "but --n");
  }
  const std::optional<std::int64_t> n = flags.sizes.front();
  std::vector<WgradFlags> runs;
  for (const std::int64_t images : n ? std::vector{*n} : std::vector<std::int64_t>{34, 408}) {
    for (const auto& [side, channels, filters, filter_side, stride] : resnet50) {
      WgradFlags& run = runs.emplace_back(flags);
      run.sizes = {images, side, side, channels, filters, filter_side, filter_side};
      run.options.stride = {stride, stride};
    }
  }
  return runs;
}

}  // namespace tileweft::cli
