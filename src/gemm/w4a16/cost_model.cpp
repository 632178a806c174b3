// Times are in microseconds. The constants are fitted to `w4a16_choices` on an H200.

#include <algorithm>
#include <cmath>

#include "gemm/w4a16/choice.hpp"
#include "gemm/w4a16/gemv/plan.hpp"
#include "planning/slowest.hpp"

namespace tileweft::detail::w4a16 {
namespace {

double streaming_time(const W4Shape& shape, const GpuModel& gpu) {
  return 1e6 * static_cast<double>(shape.batches * shape.lines * shape.steps * shape.weight_tile_bytes) /
         gpu.memory_bytes_per_second;
}

/// Every block first loads all of x.
double gemv_time(const W4Shape& shape, const GpuModel& gpu) {
  const auto units = static_cast<double>(gemv_block_warp_tiles(shape) * shape.steps);
  return 3.13 + 0.00927 * static_cast<double>(shape.tokens * shape.steps) +
         slowest_of({0.0130 * units, 1.20 * streaming_time(shape, gpu)});
}

/// One block on an SM is bound by instruction latency, and two (`doubled`) by instruction throughput, until the tensor
/// cores take longer than either. The clock falls with the `load`, the share of the SMs that work.
double step_time(const W4Form& form, bool doubled, double load) {
  const double tokens = form.tokens;
  if (!form.capabilities().has_wgmma) return (doubled ? 2 : 1) * (0.15 + 0.009 * tokens);
  const double tensor_cores = (0.0385 + 0.00366 * tokens) * (1 + 0.238 * load);
  return doubled ? 2 * slowest_of({0.241 + 0.00114 * tokens, 0.957 * tensor_cores})
                 : slowest_of({0.250 + 0.00164 * tokens, tensor_cores});
}

/// The time to add up a tile's splits, and then its pieces.
double adding_time(const W4Form& form, const Work& work) {
  const double splits = work.splits.value();
  const double pieces = work.stream_k.pieces;
  const double in_cluster = splits > 1 ? 0.254 + 0.0989 * splits + form.tokens * (0.00315 + 0.00150 * splits) : 0;
  if (work.stream_k.tiles == 0) return in_cluster;
  // The block with a long piece usually finds the short piece waiting.
  const double waiting = work.stream_k.long_pieces > work.stream_k.tiles ? 0.0478 + 0.000989 * form.tokens / splits : 0;
  return in_cluster + waiting + 1.51 + (pieces - 1) * (0.160 + 0.00638 * form.tokens) +
         (pieces > 2 ? 0.000552 * form.tokens : 0);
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
  const double storing = 0.207 + 0.00758 * choice.form.tokens;
  const double on_sms = steps * step_time(choice.form, doubled, load) * (work.paired ? 1.02 : 1) +
                        (pieces - 1) * (doubled ? 1.20 : 0.627) * storing;

  const double step_bytes =
      work.sides() * shape.weight_tile_bytes +
      2.0 * static_cast<double>(std::min<std::int64_t>(choice.form.tokens, shape.tokens)) * quant::WeightTile::depth;
  const double in_l2 = 7.03e-8 * all_steps * step_bytes;
  const double in_memory =
      streaming_time(shape, gpu) * (1.08 + 0.0201 / std::max(load, 1.0 / shape.sms) / (doubled ? 2 : 1));
  return 2.47 + (doubled ? 0.117 : 0) + (work.paired ? 0.958 : 0) + slowest_of({on_sms, in_l2, in_memory}) +
         0.115 * in_l2 + adding_time(choice.form, work) * (whole_waves > 0 ? 1.05 : 1) + storing;
}

}  // namespace tileweft::detail::w4a16
