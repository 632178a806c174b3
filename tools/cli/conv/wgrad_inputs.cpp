#include "tools/cli/conv/wgrad_inputs.hpp"

#include <algorithm>

#include "tools/cli/size.hpp"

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
  std::vector<Size> sizes;
  sizes.reserve(flags.sizes.size());
  for (std::size_t i = 0; i < flags.sizes.size(); ++i) sizes.emplace_back(wgrad_size_names.at(i), flags.sizes.at(i));
  // For each of a tensor's dimensions, the size that it states, or -1.
  const auto learn = [&](const std::string& name, const std::array<int, 4>& stated) {
    const std::optional<ConstTensor> tensor = inputs.find(name);
    if (!tensor) return;
    if (tensor->sizes.size() != 4)
      fail(ErrorKind::invalid_argument, "{} is {}, but must have 4 dimensions", name,
           detail::shape_text(tensor->sizes));
    for (int dim = 0; dim < 4; ++dim) {
      if (stated.at(dim) >= 0) sizes.at(stated.at(dim)).learn(name, tensor->sizes, dim);
    }
  };
  learn("x", {0, 1, 2, 3});
  learn("dy", {0, -1, -1, 4});
  learn("c", {4, 5, 6, -1});

  const std::int64_t channels = kind == DeviceKind::cuda ? 256 : 32;
  const auto size = [&](int i, std::int64_t otherwise) { return sizes.at(i).value().value_or(otherwise); };
  const Dims x{size(0, kind == DeviceKind::cuda ? 128 : 4), size(1, 32), size(2, 32), size(3, channels)};
  const Dims dw{size(4, channels), size(5, 3), size(6, 3), x[3] / flags.options.groups};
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
