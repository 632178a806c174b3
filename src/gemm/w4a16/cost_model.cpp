// Times are in microseconds. The constants are fitted to `w4a16_choices` on an H200.

#include <algorithm>
#include <cmath>

#include "gemm/w4a16/choice.hpp"
#include "gemm/w4a16/gemv/plan.hpp"
#include "planning/slowest.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// A tile counts as one of 128 outputs and this many times its tokens.
double lines_of(const W4Form& form) { return static_cast<double>(form.outputs) / quant::WeightTile::outputs; }

double streaming_time(const W4Shape& shape, const GpuModel& gpu) {
  return 1e6 * static_cast<double>(shape.batches * shape.lines * shape.steps * shape.weight_tile_bytes) /
         gpu.memory_bytes_per_second;
}

/// Every block first loads all of x.
double gemv_time(const W4Shape& shape, const GpuModel& gpu) {
  const auto units = static_cast<double>(gemv_block_warp_tiles(shape) * shape.steps);
  return 3.14 + 0.00982 * static_cast<double>(shape.tokens * shape.steps) +
         slowest_of({0.0147 * units, 1.14 * streaming_time(shape, gpu)});
}

/// One block on an SM is bound by instruction latency, and two (`doubled`) by instruction throughput, until the tensor
/// cores take longer than either. The clock falls with the `load`, the share of the SMs that work.
double step_time(const W4Form& form, bool doubled, double load) {
  const double tokens = form.tokens * lines_of(form);
  if (!form.capabilities().has_wgmma) return (doubled ? 2 : 1) * (0.15 + 0.009 * tokens);
  const double tensor_cores = (0.0654 + 0.00338 * tokens) * (1 + 0.331 * load);
  return doubled ? 2 * slowest_of({0.210 + 0.000509 * tokens, 1.05 * tensor_cores})
                 : slowest_of({0.259 + 0.00163 * tokens, tensor_cores});
}

/// The time to add up a tile's splits, and then its pieces.
double adding_time(const W4Form& form, const Work& work) {
  const double tokens = form.tokens * lines_of(form);
  const double splits = work.splits.value();
  const double pieces = work.stream_k.pieces;
  const double in_cluster = splits > 1 ? 0.312 + 0.0912 * splits + tokens * (0.00192 + 0.00125 * splits) : 0;
  if (work.stream_k.tiles == 0) return in_cluster;
  // The block with a long piece usually finds the short piece waiting.
  const double waiting = work.stream_k.long_pieces > work.stream_k.tiles ? 0.0401 + 0.000663 * tokens / splits : 0;
  return in_cluster + waiting + 1.38 + (pieces - 1) * (0.343 + 0.00515 * tokens) + (pieces > 2 ? 0.000412 * tokens : 0);
}

}  // namespace

double estimate_microseconds(const W4Choice& choice, const W4Shape& shape, const GpuModel& gpu) {
  if (choice.is_gemv) return gemv_time(shape, gpu);
  const Work work = work_of(choice, shape);
  const bool doubled = work.blocks() > shape.sms;
  const int whole_waves = ceil_div(work.order.count() - work.stream_k.tiles, choice.places);
  const int pieces = whole_waves + (work.stream_k.tiles > 0 ? 1 : 0);
  const double steps = 1.0 * whole_waves * ceil_div(work.steps, choice.splits) +
                       (work.stream_k.tiles > 0 ? ceil_div(work.stream_k.piece_steps.value(), choice.splits) : 0);
  const double all_steps = 1.0 * work.order.count() * work.steps;
  const double load = all_steps * work.sides() / std::max(steps, 1.0) / shape.sms / (doubled ? 2 : 1);
  const bool is_staggered = choice.form.lag() > 0 && choice.splits == 1;
  const double storing = 0.178 + (is_staggered ? 0.0109 : 0.00762) * choice.form.tokens * lines_of(choice.form);
  const double on_sms = steps * step_time(choice.form, doubled, load) * (work.paired ? 0.995 : 1) +
                        (pieces - 1) * (doubled ? 1.31 : 0.623) * storing;

  const double step_bytes =
      work.sides() * choice.form.loaded_lines() * shape.weight_tile_bytes +
      2.0 * static_cast<double>(std::min<std::int64_t>(choice.form.tokens, shape.tokens)) * quant::WeightTile::depth;
  const double in_l2 = 2.06e-8 * all_steps * step_bytes;
  const double in_memory =
      streaming_time(shape, gpu) * (1.14 + 0.0309 / std::max(load, 1.0 / shape.sms) / (doubled ? 2 : 1));
  return 2.55 + (doubled ? 0.0872 : 0) + (work.paired ? 1.50 : 0) + slowest_of({on_sms, in_l2, in_memory}) +
         0.0346 * in_l2 + adding_time(choice.form, work) * (whole_waves > 0 ? 1.31 : 1) + storing;
}

}  // namespace tileweft::detail::w4a16
