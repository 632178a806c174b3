#include "conv/choice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>

#include "conv/params.hpp"
#include "planning/mainloop_plan.hpp"
#include "planning/placement.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::conv {
namespace {

/// More slices are chosen only while their partial sums stay within this.
constexpr std::size_t most_partial_bytes = (32U << 20U) - 4 * memory_alignment;

std::pair<int, int> sides_of(const WgradChoice& choice, const WgradShape& shape) {
  return choice.swapped ? std::pair(shape.weights, shape.filters) : std::pair(shape.filters, shape.weights);
}

std::int64_t cluster_tiles_of_slice(const WgradChoice& choice, const WgradShape& shape) {
  const auto [rows, columns] = sides_of(choice, shape);
  return std::int64_t{shape.bundles} * ceil_div(rows, choice.tiling.cluster_rows()) *
         ceil_div(columns, choice.tiling.cluster_columns());
}

int clusters_of(const Tiling& tiling, const WgradShape& shape) {
  return std::max(shape.sms / tiling.cluster_blocks(), 1);
}

void add_slicings(std::vector<WgradChoice>& choices, WgradChoice choice, const WgradShape& shape, const GpuModel& gpu) {
  const std::int64_t cluster_tiles = cluster_tiles_of_slice(choice, shape);
  const std::int64_t wave = clusters_of(choice.tiling, shape);
  const bool can_slice = cluster_tiles <= 1 << 16;  // Then 32 bits can index a slice's partial sums.
  const bool may_start_in_step = choice.tiling.cluster_blocks() == 2 && cluster_tiles > 1 && has_known_gpcs(gpu);
  const std::set<std::int64_t> wanted =
      shape.slices > 0 ? std::set{can_slice ? shape.slices : 1}
                       : std::set<std::int64_t>{1, wave / 2 / cluster_tiles, wave / cluster_tiles,
                                                wave / cluster_tiles + 1, 2 * wave / cluster_tiles};
  const std::int64_t steps = std::max(shape.steps, 1);
  for (const std::int64_t slices : wanted) {
    if (slices == 0) continue;
    const int before =
        std::exchange(choice.slices, static_cast<int>(ceil_div(steps, ceil_div(steps, std::min(slices, steps)))));
    const bool is_small = shape.slices > 0 || padded_bytes(partials_of(choice, shape)) <= most_partial_bytes;
    if (choice.slices == before || !is_small || cluster_tiles > max_cluster_tiles / choice.slices) continue;
    choices.push_back(choice);
    if (may_start_in_step && cluster_tiles * choice.slices <= wave)
      choices.push_back({choice.tiling, choice.swapped, choice.slices, true});
  }
}

/// If only the last slice overflows a wave, the spare clusters share its cluster tiles, and the slice is shortened so
/// that all clusters end together. With 4 cluster tiles, 2 slices and 6 clusters:
///
///     clusters 0-3   | one tile of slice 0            |
///     clusters 4-5   | tile of slice 1 | and another  |
void shorten_last_slice(Schedule& schedule, int cluster_tiles, int slices, int steps) {
  constexpr int store_steps = 4;  // The cost of an epilogue, in K steps.
  const int long_slices = slices - 1;
  const int spare = schedule.clusters - long_slices * cluster_tiles;
  if (long_slices == 0 || spare <= 0 || spare >= cluster_tiles) return;
  const int turns = ceil_div(cluster_tiles, spare);
  const int wanted = (steps - long_slices * (turns - 1) * store_steps) / (long_slices * turns + 1);
  const int long_steps = ceil_div(steps - std::max(wanted, 0), long_slices);
  if (long_slices * long_steps >= steps) return;
  schedule.long_items = long_slices * cluster_tiles;
  schedule.long_steps = long_steps;
  schedule.k_steps = steps - long_slices * long_steps;
  schedule.clusters = schedule.long_items + ceil_div(cluster_tiles, turns);
}

std::vector<Tiling> wgrad_tilings(Tier tier) {
  std::vector<Tiling> tilings;
  if (!capabilities_of(tier).has_wgmma) {
    for (const TileForm& form : portable_wgrad_forms) tilings.push_back({.columns = form.columns});
    return tilings;
  }
  const auto add = [&](const TileForm& form) {
    for (const auto& [down, across] : {std::pair(1, 1), {2, 1}, {1, 2}})
      tilings.push_back({.columns = form.columns, .down = down, .across = across, .rows = form.rows});
  };
  std::ranges::for_each(wgrad_forms, add);
  std::ranges::for_each(short_wgrad_forms, add);
  return tilings;
}

WgradChoice quickest(const WgradShape& shape, const GpuModel& gpu, std::size_t most_bytes) {
  std::vector<WgradChoice> choices = wgrad_choices(shape, gpu);
  std::erase_if(choices,
                [&](const WgradChoice& choice) { return padded_bytes(partials_of(choice, shape)) > most_bytes; });
  if (choices.empty())
    fail(ErrorKind::invalid_argument, "conv2d_wgrad: all slices together must have at most 2^30 tiles");
  return std::ranges::min(choices, {},
                          [&](const WgradChoice& choice) { return estimate_microseconds(choice, shape, gpu); });
}

}  // namespace

std::string WgradChoice::text() const {
  return fmt::format("{}x{} in {}x{}{} by {}{}", tiling.rows, tiling.columns, tiling.down, tiling.across,
                     swapped ? " swapped" : "", slices, in_step ? " in step" : "");
}

Schedule schedule_of(const WgradChoice& choice, const WgradShape& shape) {
  const auto [rows, columns] = sides_of(choice, shape);
  const auto clusters = static_cast<int>(
      std::min<std::int64_t>(clusters_of(choice.tiling, shape), cluster_tiles_of_slice(choice, shape) * choice.slices));
  const SwizzleGroups swizzle_groups = cluster_tiles_of_slice(choice, shape) <= clusters
                                           ? single_wave_swizzle_groups(choice.tiling)
                                           : SwizzleGroups{.of_rows = true};
  Schedule schedule =
      plan_schedule(choice.tiling, std::int64_t{shape.bundles} * choice.slices, rows, columns,
                    std::int64_t{box_side} * ceil_div(shape.steps, choice.slices), swizzle_groups, clusters);
  schedule.halved_tiles = 0;
  schedule.staggers = true;
  if (choice.in_step) schedule.permutation = permute_by_gpc(clusters);
  shorten_last_slice(schedule, static_cast<int>(cluster_tiles_of_slice(choice, shape)), choice.slices, shape.steps);
  return schedule;
}

Matrix partials_of(const WgradChoice& choice, const WgradShape& shape) {
  if (choice.slices == 1) return {};
  const auto [rows, columns] = sides_of(choice, shape);
  return padded_matrix(DType::f32, std::int64_t{shape.bundles} * choice.slices, round_up(rows, patch_rows),
                       round_up(columns, patch_columns));
}

std::vector<WgradChoice> wgrad_choices(const WgradShape& shape, const GpuModel& gpu) {
  std::vector<WgradChoice> choices;
  for (const Tiling& tiling : wgrad_tilings(shape.tier)) {
    for (const bool swapped : {false, true}) {
      const WgradChoice choice{tiling, swapped, 0};
      const auto [rows, columns] = sides_of(choice, shape);
      const bool has_idle_part =
          (tiling.down > 1 && rows <= tiling.rows) || tiling.cluster_columns() - box_side >= columns;
      if (!has_idle_part) add_slicings(choices, choice, shape, gpu);
    }
  }
  return choices;
}

WgradChoice choose_wgrad(const WgradShape& shape, const GpuModel& gpu) {
  WgradShape whole = shape;
  whole.sms = gpu.sms();
  const WgradChoice best = quickest(whole, gpu, std::numeric_limits<std::size_t>::max());
  return shape == whole ? best : quickest(shape, gpu, padded_bytes(partials_of(best, whole)));
}

}  // namespace tileweft::detail::conv
