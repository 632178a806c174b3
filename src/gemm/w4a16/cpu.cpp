#include "gemm/w4a16/cpu.hpp"

#include <algorithm>
#include <vector>

#include "cpu/tiles.hpp"
#include "cpu/vectorized.hpp"
#include "gemm/w4a16/reference.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// Loads one step of x for the window's tokens, ordered by position.
void load_x(const W4Problem& problem, const cpu::Window& window, std::int64_t step, std::vector<float>& tile) {
  const std::int32_t* columns = problem.columns() + step * quant::WeightTile::depth;
  tile.clear();
  for (std::int64_t row = window.row; row < window.row + window.rows; ++row) {
    for (const std::int32_t column : std::span(columns, quant::WeightTile::depth))
      tile.push_back(column < 0 ? 0 : load_element(problem.x.at(window.batch, row, column), problem.x.dtype));
  }
}

/// Dequantises one step of the weights of the window's outputs, ordered by position.
void load_weights(const W4Problem& problem, const cpu::Window& window, std::int64_t step, std::vector<float>& tile) {
  const quant::PackedLayout& layout = problem.weight;
  tile.resize(std::size_t{quant::WeightTile::depth} * window.columns);
  auto next = tile.begin();
  for (std::int64_t column = window.column; column < window.column + window.columns; ++column) {
    const std::byte* data = problem.packed + layout.weight_tile_offset(layout.batched ? window.batch : 0, column, step);
    const auto output = static_cast<int>(column % quant::WeightTile::outputs);
    next = std::ranges::copy(reference_step(data, layout.weight_tile, output, problem.x.dtype), next).out;
  }
}

}  // namespace

void w4a16_on_cpu(const W4Problem& problem, int threads) {
  cpu::for_each_window(problem.y(), threads, [&](const cpu::Window& window) {
    std::vector<float> sums(window.size());
    std::vector<float> x;
    std::vector<float> weights;
    for (std::int64_t step = 0; step < problem.weight.steps; ++step) {
      load_x(problem, window, step, x);
      load_weights(problem, window, step, weights);
      cpu::multiply_add(x.data(), weights.data(), sums.data(), window.rows, window.columns, quant::WeightTile::depth);
    }
    cpu::store_tile(sums, window, problem.output, problem.alpha, problem.activation);
  });
}

}  // namespace tileweft::detail::w4a16
