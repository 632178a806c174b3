#include "gemm/w4a16/expand.hpp"

#include <algorithm>

#include "cpu/parallel_for.hpp"
#include "gemm/w4a16/reference.hpp"
#include "quant/packing/packing.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/text.hpp"
#include "tileweft/w4a16.hpp"

namespace tileweft {
namespace detail::w4a16 {
namespace {

using quant::WeightTile;

void expand_on_cpu(const ExpandParams& params, const quant::PackedLayout& weight, int threads) {
  const Matrix& w = params.w;
  const WeightTile& weight_tile = params.weight_tile;
  cpu::parallel_for(w.batches * w.rows, threads, [&](std::int64_t index) {
    const std::int64_t batch = index / w.rows;
    const std::int64_t row = index % w.rows;
    const auto output = static_cast<int>((params.first_output + row) % WeightTile::outputs);
    for (std::int64_t step = params.first_step; step < params.first_step + params.steps.value(); ++step) {
      const std::byte* data = params.packed + weight.weight_tile_offset(batch, params.first_output + row, step);
      const std::array weights = reference_step(data, weight_tile, output, w.dtype);
      for (int position = 0; position < WeightTile::depth; ++position) {
        const std::int64_t column =
            std::int64_t{params.columns[step * WeightTile::depth + position]} - params.first_input;
        if (column >= 0 && column < w.columns) store_element(w.at(batch, row, column), w.dtype, weights[position]);
      }
    }
  });
}

Matrix check_expansion(const PackedWeight& weight, const Tensor& w, const ExpandOptions& options) {
  const quant::PackedData& packed = weight.data();
  Arguments arguments("w4a16_expand", w.device, "w");
  const Matrix matrix = arguments.output("w", w);
  if (w.dtype == DType::f32) arguments.reject(ErrorKind::wrong_type, "w is f32, but must be f16 or bf16");
  arguments.bytes("the weight", {packed.memory.get(), packed.layout.bytes()}, packed.device);
  const auto fits = [](std::int64_t first, std::int64_t count, std::int64_t all) {
    return first >= 0 && first <= all - count;
  };
  if (w.sizes.size() != weight.sizes().size() || matrix.batches != packed.layout.batches ||
      !fits(options.first_output, matrix.rows, packed.layout.n) ||
      !fits(options.first_input, matrix.columns, packed.layout.k)) {
    arguments.reject("w is {} from output {} and input {} on, but must lie within the weight, {}, and have its batches",
                     shape_text(w.sizes), options.first_output, options.first_input, shape_text(weight.sizes()));
  }
  return matrix;
}

}  // namespace

void expand_weight(const Queue& queue, const quant::PackedLayout& weight, const std::byte* packed,
                   std::int64_t first_output, std::int64_t first_input, const Matrix& w) {
  if (w.empty()) return;
  const auto covering = [](std::int64_t first, std::int64_t count, int side) {
    return Range{first / side, ceil_div(first + count, side)};
  };
  const Range lines = covering(first_output, w.rows, WeightTile::outputs);
  const Range steps = weight.gathers ? Range{0, weight.steps} : covering(first_input, w.columns, WeightTile::depth);
  const ExpandParams params{.packed = packed,
                            .columns = reinterpret_cast<const std::int32_t*>(packed + weight.columns_offset()),
                            .weight_tile = weight.weight_tile,
                            .all_lines = weight.lines(),
                            .all_steps = weight.steps,
                            .first_line = static_cast<int>(lines.begin),
                            .first_step = static_cast<int>(steps.begin),
                            .lines = Divisor(static_cast<int>(lines.size())),
                            .steps = Divisor(static_cast<int>(steps.size())),
                            .tiles = static_cast<int>(w.batches * lines.size() * steps.size()),
                            .is_aligned = first_output % 8 == 0 && w.transposed().has_aligned_rows(),
                            .first_output = static_cast<int>(first_output),
                            .first_input = static_cast<int>(first_input),
                            .w = w};
  if (!queue.device.is_cuda()) return expand_on_cpu(params, weight, queue.processors);
  const int blocks = std::min(params.tiles, queue.most_blocks(ExpandParams::blocks_per_sm));
  queue.launch(ExpandParams::kernel(w.dtype == DType::f16 ? Half::f16 : Half::bf16, weight.weight_tile),
               {.blocks = blocks, .dependent = true}, params);
}

}  // namespace detail::w4a16

void w4a16_expand(const PackedWeight& weight, const Tensor& w, const ExpandOptions& options, const Launch& launch) {
  const detail::Matrix matrix = detail::w4a16::check_expansion(weight, w, options);
  const detail::Queue queue = detail::make_queue("w4a16_expand", w.device, launch, detail::processor_count(w.device));
  detail::w4a16::expand_weight(queue, weight.data().layout, weight.data().memory.get(), options.first_output,
                               options.first_input, matrix);
}

}  // namespace tileweft
