#include "attention/merge/merge.hpp"

#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "attention/forward/plan.hpp"
#include "cpu/parallel_for.hpp"
#include "cpu/tiles.hpp"
#include "kernels/streaming.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"
#include "tileweft/decode.hpp"

namespace tileweft {
namespace detail::attention {
namespace {

constexpr std::int64_t most_parts = 4096;

void merge_row_on_cpu(const MergeParams& params, int layer, int token, int head) {
  constexpr float nothing = -std::numeric_limits<float>::infinity();
  const AttentionSetting& setting = params.setting;
  const auto lse_of = [&](int part) {
    return load_element(params.first_lse.at(layer, head, token) + part * params.lse_step_bytes, DType::f32);
  };
  const Matrix& sinks = setting.sinks;
  const float sink = sinks.data == nullptr ? nothing : load_element(sinks.at(0, 0, head), sinks.dtype);
  float max_lse = sink;
  for (int part = 0; part < params.parts; ++part) max_lse = std::fmax(max_lse, lse_of(part));

  const cpu::Window row{head, token, 0, 1, static_cast<int>(setting.o.first.columns)};
  const Matrix first = params.first_o[layer];
  float sum = sink == nothing ? 0 : std::exp(sink - max_lse);
  std::vector<float> total(row.columns);
  std::vector<float> values;
  for (int part = 0; part < params.parts; ++part) {
    if (lse_of(part) == nothing) continue;
    const float rescale = std::exp(lse_of(part) - max_lse);
    cpu::load_tile(first.placed_at(first.data + part * params.o_step_bytes), row, values);
    for (int column = 0; column < row.columns; ++column) total[column] += rescale * values[column];
    sum += rescale;
  }
  for (float& value : total) value = sum == 0 ? 0 : value / sum;
  cpu::store_tile(total, row, Output(setting.o[layer]));
  if (setting.lse.data != nullptr)
    store_element(setting.lse.at(layer, head, token), DType::f32, max_lse + std::log(sum));
}

Dims after_first(const Dims& dims) { return Dims(std::span(dims.begin(), dims.end()).subspan(1)); }

/// Checks that `stacked` is `parts` tensors of shape `sizes`, and returns the bytes from one to the next.
std::int64_t check_stacked(const Arguments& arguments, std::string_view name, const ConstTensor& stacked,
                           std::int64_t parts, const Dims& sizes) {
  if (stacked.sizes.size() == 0 || stacked.sizes[0] != parts || after_first(stacked.sizes) != sizes)
    arguments.reject("{} is {}, but must be {} of {}, stacked", name, shape_text(stacked.sizes), parts,
                     shape_text(sizes));
  if (stacked.strides.size() != stacked.sizes.size() || stacked.strides[0] > max_elements ||
      stacked.strides[0] < -max_elements) {
    arguments.reject("{} is {}, but has strides {}", name, shape_text(stacked.sizes), shape_text(stacked.strides));
  }
  return stacked.strides[0] * size_of(stacked.dtype);
}

ConstTensor part_of(const ConstTensor& stacked, std::int64_t part) {
  return {stacked.slice(0, {part, part + 1}).data, stacked.dtype, stacked.device, after_first(stacked.sizes),
          after_first(stacked.strides)};
}

}  // namespace

void merge_parts(const Queue& queue, MergeParams params) {
  const Side& queries = params.setting.queries;
  if (!queue.device.is_cuda()) {
    return cpu::parallel_for(params.rows(), queue.processors, [&](std::int64_t row) {
      const auto token = static_cast<int>(row / queries.heads);
      merge_row_on_cpu(params, token / queries.tokens, token % queries.tokens, static_cast<int>(row % queries.heads));
    });
  }
  if (params.rows() == 0) return;
  params.setting.scores.factor = std::numbers::log2e_v<float>;
  params.o_is_aligned = is_loadable(params.setting.o);
  const std::int64_t blocks = ceil_div(params.rows() * params.quads(), StreamingKernel::threads);
  queue.launch("merge_attention", StreamingKernel::grid_for(blocks, queue), params);
}

}  // namespace detail::attention

void merge_attention(const ConstTensor& outputs, const ConstTensor& lses, const Tensor& o,
                     const MergeAttentionOptions& options, const Launch& launch) {
  using namespace detail;
  using namespace detail::attention;
  Arguments arguments("merge_attention", o.device, "o");
  if (o.sizes.size() != 3 && o.sizes.size() != 4)
    arguments.reject("o is {}, but must be [batch, length, heads, head size] or [tokens, heads, head size]",
                     shape_text(o.sizes));
  const std::int64_t parts = outputs.sizes.size() == 0 ? 1 : outputs.sizes[0];
  if (parts < 1 || parts > most_parts)
    arguments.reject("outputs is {}, but must stack from 1 to {} results", shape_text(outputs.sizes), most_parts);
  MergeParams params{.setting = {},
                     .parts = static_cast<int>(parts),
                     .first_o = {},
                     .first_lse = {},
                     .o_step_bytes = check_stacked(arguments, "outputs", outputs, parts, o.sizes),
                     .lse_step_bytes = check_stacked(arguments, "lses", lses, parts, lse_sizes(o.sizes))};
  if (lses.dtype != DType::f32)
    arguments.reject(ErrorKind::wrong_type, "lses is {}, but must be f32", name_of(lses.dtype));
  AttentionSetting& setting = params.setting;
  setting.o = heads_of(arguments, "o", o, true);
  setting.sequences = static_cast<int>(setting.o.layers);
  setting.queries = {.heads = static_cast<int>(o.sizes[-2]), .tokens = static_cast<int>(o.sizes[-3])};
  if (static_cast<double>(setting.sequences) * setting.queries.tokens * setting.queries.heads > max_extent)
    arguments.reject("o is {}, but must have at most {} rows over all heads", shape_text(o.sizes), max_extent);
  if (options.lse) setting.lse = check_lse(arguments, *options.lse, o.sizes);
  for (std::int64_t part = parts - 1; part >= 0; --part) {
    Arguments with_part = arguments;
    params.first_o = heads_of(with_part, "outputs", part_of(outputs, part));
    params.first_lse = with_part.input("lses", part_of(lses, part));
  }
  merge_parts(make_queue(arguments.operation(), o.device, launch, processor_count(o.device)), params);
}

}  // namespace tileweft
