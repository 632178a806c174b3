#include "moe/gemv.hpp"

#include <cmath>

#include "moe/gemv_params.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::moe {

bool suits_gemv(const ExpertsProblem& problem, const Queue& queue) {
  const Slots& slots = problem.slots;
  const auto is_streamed = [](const Matrix& matrix) {
    return !matrix.empty() && matrix.is_whole_vectors() && matrix.columns < 1 << 20;
  };
  if (!queue.device.is_cuda() || problem.factors || problem.down.packed || slots.count() == 0 ||
      slots.top_k() > warp_size || slots.count() > 64 || !is_streamed(problem.x) ||
      !is_streamed(problem.gate_up.matrix) || !is_streamed(problem.down.matrix))
    return false;
  // An expert is read once for each slot that names it. That must cost less than the GEMMs' two other kernels do.
  constexpr double saved_seconds = 8e-6;
  const double chance = std::min(static_cast<double>(slots.top_k()) / slots.all_experts, 1.0);
  const double repeats = slots.experts * (slots.tokens() * chance - 1 + std::pow(1 - chance, slots.tokens()));
  const auto expert_bytes = static_cast<double>(6 * problem.hidden() * problem.intermediate());
  return repeats * expert_bytes < saved_seconds * model_of(queue.device.index).memory_bytes_per_second;
}

void run_gemv(grouped::Scratch& scratch, const ExpertsProblem& problem, const Output& y) {
  const Slots& slots = problem.slots;
  const Matrix gated = scratch.matrix(problem.x.dtype, slots.count(), problem.intermediate());
  if (scratch.is_rehearsal()) return;
  const Queue& queue = scratch.queue();
  const GemvParams params{slots,
                          problem.x,
                          problem.gate_up.matrix,
                          problem.down.matrix,
                          problem.gate_up_bias,
                          problem.down_bias,
                          problem.gate,
                          gated,
                          y};
  const auto launch = [&](const std::string& kernel, std::int64_t items, int warps) {
    const std::int64_t blocks = std::min<std::int64_t>(ceil_div(items, warps), queue.most_blocks(64));
    queue.launch(kernel + std::string(name_of(gated.dtype)), {.blocks = static_cast<int>(blocks), .dependent = true},
                 params);
  };
  launch("experts_up_gemv_", gated.rows * gated.columns, GemvParams::up_warps);
  launch("experts_down_gemv_", slots.tokens() * problem.hidden() / 2, GemvParams::down_warps);
}

}  // namespace tileweft::detail::moe
