#include "gemm/grouped/choice.hpp"

#include <cmath>
#include <ranges>

#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::grouped {
namespace {

/// The microseconds that one SM takes for a step of an average 4-bit tile. Two blocks on an SM hide each other's
/// latencies. Past that, a tile costs the dequantisation of its weights, and the tokens that it multiplies.
double w4_step_time(const w4a16::W4Form& form, const Load& load) {
  if (!form.capabilities().has_wgmma) return 0.22 + 0.0029 * form.tokens;
  const double tokens = std::min(load.rows / std::max(load.row_tiles(form.tokens), 1e-9) + 12, 1.0 * form.tokens);
  if (form.blocks_per_sm() > 1) return 0.26 + 0.0004 * form.tokens + 0.0022 * std::max(tokens - 16, 0.0);
  return std::max(0.55 + 0.0006 * form.tokens, 0.2 + 0.0042 * tokens);
}

/// The microseconds that a product takes. A wave of tiles takes the longer of a tile's own time and that of all their
/// weights, so a last wave of few tiles is dear, unless the next product fills it up. How many tiles it has is
/// uncertain, so the time is a mean over some counts.
double estimate(const TileForm& form, const Load& load, const Weights& weights, bool hands_over, const GpuModel& gpu,
                int sms) {
  constexpr double sm_bytes = 80e3;  // What one SM can load in a microsecond.
  constexpr double between_tiles = 1.2;
  const auto steps = static_cast<double>(ceil_div(weights.inputs(), Hopper::depth));
  const auto across = static_cast<double>(ceil_div(weights.outputs(), form.columns));
  const double row_tiles = std::max(load.row_tiles(form.rows), 1e-9);
  const double touched = load.row_tiles(std::numeric_limits<int>::max());
  const double weight_bytes = steps * form.columns * line_bytes;
  const double arithmetic =
      between_tiles + load.row_tiles(Hopper::short_rows) / row_tiles * (steps + 1) * 0.0015 * form.columns;
  // Gathered rows take twice as long to load.
  const double row_bytes = (hands_over ? 2 : 1) * load.rows / row_tiles * steps * line_bytes;
  const double own = std::max(arithmetic, (weight_bytes + row_bytes) / sm_bytes);
  const double reading = 1e6 * touched / row_tiles * weight_bytes / gpu.memory_bytes_per_second;
  const double wave = std::max(own, sms * reading);
  const double spread =
      std::sqrt(std::max(touched * (1 - touched / load.groups), std::min(row_tiles - touched, touched) / 4));
  double sum = 0;
  for (const double deviation : {-1.0, -0.5, 0.0, 0.5, 1.0}) {
    const double tiles = std::max(std::round(row_tiles + deviation * spread), 1.0) * across;
    const double last = hands_over && tiles > 2 * sms ? 0 : std::fmod(tiles, sms);
    sum += (tiles - last) / sms * wave + (last > 0 ? std::max(own, last * reading) : 0);
  }
  return sum / 5 + own / 4;  // Blocks do not keep in step, so the last ones end alone.
}

}  // namespace

double Load::row_tiles(int height) const {
  const double mean = rows / std::max(groups, 1);
  if (mean > 3.0 * height) return groups * (mean / height + 0.5);
  // Real routers favour some experts, which adds to the spread of chance.
  const double spread = std::sqrt(2 * (mean + mean * mean / 8));
  double tiles = -std::expm1(-mean);
  for (int full = height; full < mean + 3 * spread; full += height)
    tiles += std::erfc((full + 0.5 - mean) / spread) / 2;
  return groups * tiles;
}

int choose_tile_rows(const Load& load, const Weights& weights, Tier tier) {
  const bool has_wgmma = capabilities_of(tier).has_wgmma;
  if (weights.packed) {
    const auto forms = has_wgmma ? std::span<const w4a16::W4Form>(w4_forms) : portable_w4_forms;
    return std::ranges::min(
               forms, {},
               [&](const w4a16::W4Form& form) { return load.row_tiles(form.tokens) * w4_step_time(form, load); })
        .tokens;
  }
  // Short tiles leave room for more stages of weights.
  const bool is_short = has_wgmma && major_of(weights.matrix) == Major::k && load.rows <= 24.0 * load.groups;
  return is_short ? Hopper::short_rows : Hopper::rows;
}

TileForm choose_form(const Load& load, const Weights& weights, int tile_rows, bool hands_over, const GpuModel& gpu,
                     int sms) {
  const auto forms = gpu.capabilities().has_wgmma ? std::span<const TileForm>(gemm_forms) : portable_gemm_forms;
  const auto fits = [&](const TileForm& form) { return form.rows == tile_rows && form.b == major_of(weights.matrix); };
  return std::ranges::min(forms | std::views::filter(fits), {},
                          [&](const TileForm& form) { return estimate(form, load, weights, hands_over, gpu, sms); });
}

std::int64_t choose_span_tiles(double row_tiles, std::int64_t tiles_across, std::int64_t steps, int blocks) {
  // Drawing a span takes about a microsecond, but the blocks end evenly only if each draws many.
  constexpr std::int64_t span_steps = 16;
  constexpr double block_spans = 10;
  const auto most = static_cast<std::int64_t>(row_tiles * static_cast<double>(tiles_across) / blocks / block_spans);
  const std::int64_t tiles = std::max<std::int64_t>(std::min(span_steps / std::max<std::int64_t>(steps, 1), most), 1);
  return ceil_div(tiles_across, ceil_div(tiles_across, tiles));
}

}  // namespace tileweft::detail::grouped
