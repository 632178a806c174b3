// Times are in microseconds, without the launch that either kernel takes.

#include "gemm/dense/direct.hpp"

#include <algorithm>
#include <cmath>

#include "copy/copy.hpp"
#include "planning/mainloop_plan.hpp"
#include "planning/stream_k_plan.hpp"

namespace tileweft::detail::dense {
namespace {

/// The time to read or write a matrix once.
double streaming_time(const Matrix& matrix, const GpuModel& gpu) {
  const std::int64_t elements = (matrix.batch_stride == 0 ? 1 : matrix.batches) * matrix.rows * matrix.columns;
  return 1.1e6 * static_cast<double>(elements * size_of(matrix.dtype)) / gpu.memory_bytes_per_second;
}

double streaming_time(const GemmProblem& problem, const GpuModel& gpu) {
  return streaming_time(problem.a, gpu) + streaming_time(problem.b, gpu) + streaming_time(problem.d(), gpu);
}

std::int64_t tile_count(const GemmProblem& problem, int rows, int columns) {
  return problem.d().batches * ceil_div(problem.a.rows, rows) * ceil_div(problem.b.rows, columns);
}

/// The GEMM kernel's time for a problem that leaves its tensor cores idle. However small a tile is, it keeps an SM for
/// 0.8 microseconds, and each further step for 0.15.
double tiled_time(const GemmProblem& problem, const GpuModel& gpu) {
  const double waves = static_cast<double>(tile_count(problem, Hopper::rows, Hopper::rows)) / gpu.sms();
  const auto steps = static_cast<double>(ceil_div(problem.a.columns, Hopper::depth) - 1);
  const double on_sms = 0.8 * std::ceil(waves) + 0.15 * steps * std::max(waves, 1.0 / max_cluster_blocks);
  const auto staging = [&](const Matrix& operand) {
    return needs_staging(operand) ? 2 + 2 * streaming_time(operand, gpu) : 0;
  };
  return staging(problem.a) + staging(problem.b) + std::max(on_sms, streaming_time(problem, gpu));
}

/// A warp waits for memory twice in each round. An operand that is not contiguous along K takes a load for each
/// element, and a column-major result a store for each.
double direct_time(const GemmProblem& oriented, const DirectChoice& choice, const GpuModel& gpu) {
  const int splits = 1 << choice.splits_log2;
  const std::int64_t waves = ceil_div(tile_count(oriented, DirectForm::rows, choice.form.columns) * splits,
                                      gpu.sms() * DirectParams::blocks_per_sm * DirectParams::warps);
  const std::int64_t rounds = ceil_div(ceil_div(oriented.a.columns, choice.form.round_depth()), splits);
  const auto loading = [&](const Matrix& operand, int rows) {
    return 0.5 + (operand.column_stride == 1 ? 0.007 : 0.02) * rows * choice.form.steps;
  };
  const double round = loading(oriented.a, DirectForm::rows) + loading(oriented.b, choice.form.columns);
  const double end = 0.4 + 0.05 * splits + (oriented.d().is_column_major() ? 0.01 * choice.form.columns : 0);
  return static_cast<double>(waves) * (static_cast<double>(rounds) * round + end);
}

}  // namespace

std::optional<DirectChoice> choose_direct(const GemmProblem& problem, const GpuModel& gpu) {
  const Matrix& a = problem.a;
  const Matrix& b = problem.b;
  if (size_of(a.dtype) != 2 || a.empty() || b.empty()) return std::nullopt;
  const bool has_few_tokens = std::min(a.rows, b.rows) <= DirectForm::rows;
  if (problem.d().batches == 1 && !(has_few_tokens && (needs_staging(a) || needs_staging(b)))) return std::nullopt;

  std::optional<DirectChoice> best;
  double least = tiled_time(problem, gpu);
  if (least <= streaming_time(problem, gpu)) return std::nullopt;  // No kernel is quicker than memory.
  for (const bool transposed : {false, true}) {
    const GemmProblem oriented = transposed ? problem.transposed() : problem;
    for (const DirectForm& form : direct_forms) {
      if (tile_count(oriented, DirectForm::rows, form.columns) > max_cluster_tiles) continue;
      for (int splits_log2 = 0; 1 << splits_log2 <= DirectParams::warps; ++splits_log2) {
        if (a.columns >> splits_log2 > longest_run) continue;
        const DirectChoice choice{form, transposed, splits_log2};
        if (const double time = direct_time(oriented, choice, gpu); time < least) {
          least = time;
          best = choice;
        }
      }
    }
  }
  return best;
}

void run_direct(const Queue& queue, const DirectChoice& choice, const GemmProblem& problem) {
  const auto& [form, transposed, splits_log2] = choice;
  const GemmProblem oriented = transposed ? problem.transposed() : problem;
  const auto tiles = static_cast<int>(tile_count(oriented, DirectForm::rows, form.columns));
  const int blocks =
      std::min(ceil_div(tiles, DirectParams::warps >> splits_log2), queue.most_blocks(DirectParams::blocks_per_sm));
  queue.launch(form.kernel(problem.a.dtype), {.blocks = blocks, .dependent = true},
               DirectParams{.a = {oriented.a, vector_limit(oriented.a)},
                            .b = {oriented.b, vector_limit(oriented.b)},
                            .tiles = tiles,
                            .tiles_down = Divisor(static_cast<int>(ceil_div(oriented.a.rows, DirectForm::rows))),
                            .tiles_across = Divisor(static_cast<int>(ceil_div(oriented.b.rows, form.columns))),
                            .splits_log2 = splits_log2,
                            .alpha = oriented.alpha,
                            .output = oriented.output,
                            .function = {oriented.activation}});
}

}  // namespace tileweft::detail::dense
