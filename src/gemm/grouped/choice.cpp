#include "gemm/grouped/choice.hpp"

#include <cmath>
#include <ranges>

#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::grouped {
namespace {

/// In microseconds, for one SM and one step of a 4-bit tile.
double w4_step_time(const w4a16::W4Form& form) { return 0.22 + 0.0029 * form.tokens + (form.tokens > 128 ? 0.1 : 0); }

/// The microseconds that a product takes: the longer of its arithmetic and its reading, and the last wave's idle time.
double estimate(const TileForm& form, const Load& load, const Weights& weights, const GpuModel& gpu, int sms) {
  constexpr double sm_bytes = 70e3;  // What one SM can load in a microsecond.
  const auto steps = static_cast<double>(ceil_div(weights.inputs(), Hopper::depth));
  const auto across = static_cast<double>(ceil_div(weights.outputs(), form.columns));
  const double tiles = load.row_tiles(form.rows) * across;
  const double warpgroups = load.row_tiles(Hopper::short_rows) * across;
  const double weight_bytes = steps * form.columns * line_bytes;
  const double arithmetic = warpgroups * (steps + 1) * 0.0015 * form.columns;
  // A gathered line costs nearly two of TMA's.
  const double row_bytes = 1.8 * load.rows * across * steps * line_bytes;
  const double busy = std::max(arithmetic, (tiles * weight_bytes + row_bytes) / sm_bytes);
  const double memory =
      1e6 * load.row_tiles(std::numeric_limits<int>::max()) * across * weight_bytes / gpu.memory_bytes_per_second;
  return std::max(busy / sms, memory) + busy / std::max(tiles, 1.0) / 2;
}

}  // namespace

double Load::row_tiles(int height) const {
  const double mean = rows / std::max(groups, 1);
  if (mean > 3.0 * height) return groups * (mean / height + 0.5);
  // Real routers favour some experts, which adds to the spread of chance.
  const double spread = std::sqrt(2 * (mean + mean * mean / 64));
  double tiles = -std::expm1(-mean);
  for (double full = height; full < mean + 3 * spread; full += height)
    tiles += std::erfc((full + 0.5 - mean) / spread) / 2;
  return groups * tiles;
}

int choose_tile_rows(const Load& load, const Weights& weights, Tier tier) {
  const bool has_wgmma = capabilities_of(tier).has_wgmma;
  if (weights.packed) {
    const auto forms = has_wgmma ? std::span<const w4a16::W4Form>(w4_forms) : portable_w4_forms;
    return std::ranges::min(forms, {},
                            [&](const w4a16::W4Form& form) { return load.row_tiles(form.tokens) * w4_step_time(form); })
        .tokens;
  }
  // Short tiles leave room for more stages of weights.
  const bool is_short = has_wgmma && major_of(weights.matrix) == Major::k && load.rows <= 24.0 * load.groups;
  return is_short ? Hopper::short_rows : Hopper::rows;
}

TileForm choose_form(const Load& load, const Weights& weights, int tile_rows, const GpuModel& gpu, int sms) {
  const auto forms = gpu.capabilities().has_wgmma ? std::span<const TileForm>(gemm_forms) : portable_gemm_forms;
  const auto fits = [&](const TileForm& form) { return form.rows == tile_rows && form.b == major_of(weights.matrix); };
  return std::ranges::min(forms | std::views::filter(fits), {},
                          [&](const TileForm& form) { return estimate(form, load, weights, gpu, sms); });
}

}  // namespace tileweft::detail::grouped
