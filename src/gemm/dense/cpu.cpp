#include "gemm/dense/cpu.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "cpu/tiles.hpp"
#include "cpu/vectorized.hpp"

namespace tileweft::detail::dense {

namespace {

/// Calls `take(terms)` after the products of each tile along K have been added to `terms`.
template <class Take>
std::vector<float> multiply(const GemmProblem& problem, const cpu::Window& window, const Take& take) {
  std::vector<float> terms(window.size());
  std::vector<float> a;
  std::vector<float> b;
  for (std::int64_t k = 0; k < problem.a.columns; k += cpu::tile_side) {
    const int depth = static_cast<int>(std::min<std::int64_t>(cpu::tile_side, problem.a.columns - k));
    cpu::load_tile(problem.a, {window.batch, window.row, k, window.rows, depth}, a);
    cpu::load_tile(problem.b, {window.batch, window.column, k, window.columns, depth}, b);
    cpu::multiply_add(a.data(), b.data(), terms.data(), window.rows, window.columns, depth);
    take(terms);
  }
  return terms;
}

std::vector<float> multiply_bytes(const GemmProblem& problem, const cpu::Window& window) {
  static_assert(cpu::tile_side * 128 * 128 <= 1 << 24, "one tile's sums are exact as floats");
  std::vector<std::int32_t> exact(window.size());
  std::vector<float> sums = multiply(problem, window, [&](std::vector<float>& terms) {
    for (std::size_t i = 0; i < terms.size(); ++i) exact[i] += static_cast<std::int32_t>(std::exchange(terms[i], 0.0F));
  });
  std::ranges::transform(exact, sums.begin(), [&](std::int32_t sum) {
    return problem.d().dtype == DType::i32 ? std::bit_cast<float>(sum) : static_cast<float>(sum);
  });
  return sums;
}

}  // namespace

void gemm_on_cpu(const GemmProblem& problem, int threads) {
  cpu::for_each_window(problem.d(), threads, [&](const cpu::Window& window) {
    std::vector<float> sums = problem.a.dtype == DType::i8 ? multiply_bytes(problem, window)
                                                           : multiply(problem, window, [](const auto& /*terms*/) {});
    cpu::store_tile(sums, window, problem.output, problem.alpha, problem.activation);
  });
}

}  // namespace tileweft::detail::dense
