// Times are in microseconds. The constants are fitted to `w4a16_choices` on an H100 and an H200, without pairs of
// blocks. Pairs gain about 2% from 128 tokens up, which is less than the model expects.

#include <algorithm>
#include <cmath>

#include "gemm/w4a16/choice.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The time to start a piece, and to store its output or its partial accumulator.
constexpr double piece_time = 1.8;

/// One block on an SM is bound by instruction latency, and two (`doubled`) by instruction throughput, until the tensor
/// cores take longer than either.
double step_time(const W4Form& form, bool doubled) {
  const double tokens = form.tokens;
  const double tensor_cores = form.capabilities().has_wgmma ? 0.0743 + 0.00416 * tokens : 0.15 + 0.009 * tokens;
  return doubled ? 2 * std::max(0.188 + 0.00188 * tokens, tensor_cores)
                 : std::max(0.256 + 0.00188 * tokens, tensor_cores);
}

/// The time that stream-K adds to a block, besides the steps themselves.
double sharing_time(const W4Form& form, const Work& work, const W4Shape& shape) {
  const int uneven = work.sharers % work.shared_tiles != 0 ? 1 : 0;
  const auto tokens =
      static_cast<double>(form.polls() ? std::min<std::int64_t>(form.tokens, round_up(shape.tokens, 2)) : form.tokens);
  const double pieces_of_tile = 1.0 * work.sharers / work.shared_tiles + uneven;
  const double pieces = work.sides() * (work.sharers + uneven * work.shared_tiles);
  return (1 + uneven) * piece_time + 0.178 + (form.polls() ? 0 : 0.593) + 0.0273 * pieces_of_tile +
         tokens * (0.0107 * pieces_of_tile + 0.00013 * pieces);
}

}  // namespace

double estimate_microseconds(const W4Choice& choice, const W4Shape& shape, const GpuModel& gpu) {
  const Work work = work_of(choice, shape);
  const bool doubled = work.blocks > shape.sms;
  const double step = step_time(choice.form, doubled);
  // Two blocks per SM leave the next kernel no room to start early by PDL.
  double compute = (doubled ? 0.946 : 0) +
                   ceil_div(work.order.count() - work.shared_tiles, choice.places) * (piece_time + work.steps * step);
  if (work.sharers > 0)
    compute += ceil_div(work.shared_tiles * work.steps, work.sharers) * step + sharing_time(choice.form, work, shape);

  const auto number = [](std::int64_t value) { return static_cast<double>(value); };
  const double memory = 1.93 + 1e6 * number(shape.batches * shape.lines * shape.steps * shape.weight_tile_bytes) /
                                   gpu.memory_bytes_per_second;
  const double step_bytes =
      work.sides() * shape.weight_tile_bytes +
      number(std::min<std::int64_t>(choice.form.tokens, shape.tokens)) * quant::WeightTile::depth * 2;
  const double l2 = 0.0885e-6 * work.order.count() * work.steps * step_bytes;
  // Compute, memory and L2 overlap, but not fully.
  return std::cbrt(std::pow(compute, 3) + std::pow(memory, 3) + std::pow(l2, 3));
}

}  // namespace tileweft::detail::w4a16
