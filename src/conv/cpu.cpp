#include "conv/cpu.hpp"

#include <algorithm>
#include <vector>

#include "conv/reference.hpp"
#include "cpu/tiles.hpp"
#include "cpu/vectorized.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::conv {

void wgrad_on_cpu(const WgradProblem& problem, int threads) {
  const Matrix shape{.batches = problem.groups, .rows = problem.group_filters(), .columns = problem.filter_size()};
  cpu::for_each_window(shape, threads, [&](const cpu::Window& window) {
    const auto group = static_cast<int>(window.batch);
    const auto filter = static_cast<int>(window.batch * shape.rows + window.row);
    const auto weight = static_cast<int>(window.column);
    std::vector<float> sums(window.size());
    std::vector<float> dy(std::size_t{cpu::tile_side} * window.rows);
    std::vector<float> x(std::size_t{cpu::tile_side} * window.columns);
    for (std::int64_t first = 0; first < problem.pixels(); first += cpu::tile_side) {
      const Range pixels{first, std::min<std::int64_t>(first + cpu::tile_side, problem.pixels())};
      for (int i = 0; i < window.rows; ++i) dy_terms(problem, filter + i, pixels, &dy[i * pixels.size()]);
      for (int j = 0; j < window.columns; ++j) x_terms(problem, group, weight + j, pixels, &x[j * pixels.size()]);
      cpu::multiply_add(dy.data(), x.data(), sums.data(), window.rows, window.columns, static_cast<int>(pixels.size()));
    }
    for (int i = 0; i < std::ssize(sums); ++i) {
      const auto at = [&](const Stack& weights) {
        return weight_at(weights, filter + i / window.columns, weight + i % window.columns);
      };
      const float addend = problem.c ? problem.beta * load_element(at(*problem.c), problem.c->first.dtype) : 0;
      store_element(at(problem.dw), problem.dw.first.dtype, problem.alpha * sums[i] + addend);
    }
  });
}

}  // namespace tileweft::detail::conv
