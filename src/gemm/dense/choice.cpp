#include "gemm/dense/choice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>

#include "gemm/dense/params.hpp"
#include "planning/mainloop_plan.hpp"
#include "planning/placement.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::dense {
namespace {

std::int64_t cluster_tiles_of(const Tiling& tiling, const GemmShape& oriented) {
  return oriented.batches * ceil_div(oriented.m, tiling.cluster_rows()) *
         ceil_div(oriented.n, tiling.cluster_columns());
}

/// Whether every block of a cluster would have something to do.
bool suits(const Tiling& tiling, const GemmShape& oriented) {
  return (tiling.down - 1) * tiling.rows < oriented.m && (tiling.across - 1) * tiling.columns < oriented.n &&
         (tiling.splits == 1 || tiling.splits * 2 * Hopper::depth <= oriented.k);
}

/// Adds `choice` if it can run, and also its `in_step` variant if that could be quicker.
void add_choice(std::vector<GemmChoice>& choices, const GemmChoice& choice, const GemmShape& shape,
                const GpuModel& gpu) {
  const GemmShape oriented = choice.transposed ? shape.transposed() : shape;
  const Tiling& tiling = choice.tiling;
  const bool is_split = choice.kind == KernelKind::split;
  const int resident = resident_clusters(tiling, shape, gpu);
  const std::int64_t count = cluster_tiles_of(tiling, oriented);
  // Only a persistent grid can keep to a limit on SMs over several waves.
  const bool keeps_limit = !is_split || shape.sms >= gpu.sms() || count <= resident;
  // Under a limit, other kernels may leave our SMs scattered in pairs, where a larger cluster would never start.
  const bool finds_room = shape.sms >= gpu.sms() || tiling.cluster_blocks() <= 2;
  const bool fits =
      resident > 0 && keeps_limit && finds_room && count <= max_cluster_tiles / (is_split ? max_cluster_blocks : 1);
  const bool always = choice.kind == KernelKind::dense && tiling == wide_tiling;
  if (!always && (!fits || !suits(tiling, oriented))) return;
  choices.push_back(choice);
  // Starting in step merges the L2 requests for one operand, so the other operand must be multicast.
  const bool is_pair = tiling.tiles_per_cluster() == 2 && tiling.splits == 1;
  if (is_pair && has_known_gpcs(gpu) && count <= resident && oriented.m > tiling.rows && oriented.n > tiling.columns) {
    choices.push_back({choice.kind, choice.transposed, tiling, true});
  }
}

/// Adds a choice for every cluster shape that this kernel can run in.
void add_tilings(std::vector<GemmChoice>& choices, GemmChoice choice, const GemmShape& shape, const GpuModel& gpu) {
  constexpr std::array<std::pair<int, int>, 6> cluster_tiles{{{1, 1}, {2, 1}, {1, 2}, {4, 1}, {2, 2}, {1, 4}}};
  for (const auto& [down, across] : cluster_tiles) {
    // A block's part of a tile must be whole groups of 8 lines.
    if (choice.tiling.columns / down % 8 != 0) continue;
    // Clusters of four tiles never gain from ping-pong or split-K.
    const bool is_four = down * across == 4;
    if (is_four && choice.kind == KernelKind::ping_pong) continue;
    const int most_splits = choice.kind == KernelKind::split && !is_four ? max_cluster_blocks / (down * across) : 1;
    for (int splits = 1; splits <= most_splits; ++splits) {
      choice.tiling = {choice.tiling.columns, down, across, splits, choice.tiling.rows};
      if (accumulators_received(choice.tiling.rows, splits) <=
          accumulators_receivable(choice.tiling.rows, choice.tiling.columns))
        add_choice(choices, choice, shape, gpu);
    }
  }
}

std::vector<GemmChoice> portable_choices(const GemmShape& shape) {
  std::vector<GemmChoice> choices;
  for (const TileForm& form : shape.is_16_bit ? std::span<const TileForm>(portable_forms) : portable_other_type_forms) {
    for (const bool transposed : {false, true}) {
      const GemmShape oriented = transposed ? shape.transposed() : shape;
      const bool can_store = transposed == shape.d_is_column_major || form.columns == sideways_columns;
      if (form.a == oriented.a && form.b == oriented.b && can_store &&
          cluster_tiles_of({form.columns}, oriented) < INT32_MAX - 4096)
        choices.push_back({KernelKind::dense, transposed, {form.columns}});
    }
  }
  if (choices.empty()) fail(ErrorKind::invalid_argument, "gemm: the result has more than 2^31 tiles");
  return choices;
}

}  // namespace

int resident_clusters(const Tiling& tiling, const GemmShape& shape, const GpuModel& gpu) {
  const int size = tiling.cluster_blocks();
  return std::min(gpu.clusters.at(size), std::max(shape.sms, 2) / size);
}

std::string_view kernel_prefix(KernelKind kind) {
  if (kind == KernelKind::ping_pong) return ping_pong_name;
  return kind == KernelKind::dense ? dense_name : split_name;
}

std::string GemmChoice::text() const {
  return fmt::format("{} {} {}x{} {}x{}x{}{}", kernel_prefix(kind), transposed ? "b*a" : "a*b", tiling.rows,
                     tiling.columns, tiling.down, tiling.across, tiling.splits, in_step ? " in step" : "");
}

std::vector<GemmChoice> gemm_choices(const GemmShape& shape, const GpuModel& gpu) {
  if (!gpu.capabilities().has_wgmma) return portable_choices(shape);
  std::vector<GemmChoice> choices;
  const auto add = [&](KernelKind kind, std::span<const TileForm> forms, bool transposed) {
    const GemmShape oriented = transposed ? shape.transposed() : shape;
    for (const TileForm& form : forms) {
      if (form.a == oriented.a && form.b == oriented.b)
        add_tilings(choices, {kind, transposed, {.columns = form.columns, .rows = form.rows}}, shape, gpu);
    }
  };
  if (!shape.is_16_bit) {
    add(KernelKind::dense, other_type_forms, shape.d_is_column_major);
    return choices;
  }
  // TMA stores along rows, so the layout of d decides whether these kernels compute the transpose.
  add(KernelKind::dense, dense_forms, shape.d_is_column_major);
  add(KernelKind::dense, transposed_forms, shape.d_is_column_major);
  add(KernelKind::ping_pong, ping_pong_forms, shape.d_is_column_major);
  for (const bool transposed : {false, true}) {
    add(KernelKind::split, split_forms, transposed);
    add(KernelKind::split, short_split_forms, transposed);
  }
  return choices;
}

Schedule schedule_of(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu) {
  const GemmShape oriented = choice.transposed ? shape.transposed() : shape;
  const Tiling& tiling = choice.tiling;
  const int resident = resident_clusters(tiling, shape, gpu);
  const SwizzleGroups swizzle_groups = cluster_tiles_of(tiling, oriented) <= resident
                                           ? single_wave_swizzle_groups(tiling)
                                           : SwizzleGroups{.of_rows = true};
  Schedule schedule = plan_schedule(tiling, shape.batches, oriented.m, oriented.n, shape.k, swizzle_groups, resident);
  const bool persistent = choice.kind != KernelKind::split;
  if (!persistent) schedule.halved_tiles = 0;
  schedule.clusters = persistent ? std::min(resident, schedule.items()) : schedule.items();
  if (choice.in_step) schedule.permutation = permute_by_gpc(schedule.clusters);
  return schedule;
}

GemmChoice choose_gemm(const GemmShape& shape, const GpuModel& gpu) {
  std::multimap<double, GemmChoice> by_time;
  for (const GemmChoice& choice : gemm_choices(shape, gpu))
    by_time.emplace(estimate_microseconds(choice, shape, gpu), choice);
  return by_time.begin()->second;
}

}  // namespace tileweft::detail::dense
