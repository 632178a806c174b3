#include "gemm/dense/choice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <span>

#include "gemm/dense/params.hpp"
#include "planning/mainloop_plan.hpp"
#include "planning/placement.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::dense {
namespace {

/// The time to store a piece of a shared tile, in K steps.
constexpr int store_steps = 3;

std::int64_t cluster_tiles_of(const Tiling& tiling, const GemmShape& oriented) {
  return oriented.batches * ceil_div(oriented.m, tiling.cluster_rows()) *
         ceil_div(oriented.n, tiling.cluster_columns());
}

/// Whether every block of a cluster would have something to do.
bool suits(const Tiling& tiling, const GemmShape& oriented) {
  return (tiling.down - 1) * tiling.rows < oriented.m && (tiling.across - 1) * tiling.columns < oriented.n &&
         (tiling.splits == 1 || tiling.splits * 2 * Hopper::depth <= oriented.k);
}

/// The most K steps that one accumulator may take: see `StreamK::run_steps`. With few tiles it is twice what an even
/// split of K over the GPU gives, so that no plan is much less accurate than another.
int most_run_steps(const GemmShape& shape, const GpuModel& gpu) {
  const auto steps = static_cast<double>(ceil_div(shape.k, Hopper::depth));
  constexpr double longest_steps = double{longest_run} / Hopper::depth;
  const auto tiles = static_cast<double>(cluster_tiles_of({wide_tiling.columns}, shape));
  return static_cast<int>(std::clamp(2 * steps * tiles / gpu.sms(), longest_steps * 3 / 8, longest_steps));
}

/// Adds `choice` if it can run, with each of its variants that could be quickest.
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
  const auto steps = static_cast<int>(ceil_div(shape.k, Hopper::depth));
  // A shorter K would not repay the partial sums, and `gemm_workspace_bytes` promises that it needs no workspace.
  const bool shares_tiles = choice.kind == KernelKind::stream_k && shape.k > 1024;
  const bool may_start_in_step = tiling.cluster_blocks() == 2 && has_known_gpcs(gpu) && count <= resident &&
                                 oriented.m > tiling.rows && oriented.n > tiling.columns;
  for (const KCut cut : k_cuts({shares_tiles ? static_cast<int>(count % resident) : 0, steps, resident, store_steps})) {
    choices.push_back({choice.kind, choice.transposed, tiling, false, cut});
    if (may_start_in_step) choices.push_back({choice.kind, choice.transposed, tiling, true, cut});
  }
}

/// Adds a choice for every cluster shape that this kernel can run in.
void add_tilings(std::vector<GemmChoice>& choices, GemmChoice choice, const GemmShape& shape, const GpuModel& gpu) {
  constexpr std::array<std::pair<int, int>, 6> cluster_tiles{{{1, 1}, {2, 1}, {1, 2}, {4, 1}, {2, 2}, {1, 4}}};
  for (const auto& [down, across] : cluster_tiles) {
    // A block's part of a tile must be whole groups of 8 lines.
    if (choice.tiling.columns / down % 8 != 0) continue;
    // Clusters of four tiles never gain from ping-pong, or from dividing K.
    const bool is_four = down * across == 4;
    if (is_four && (choice.kind == KernelKind::ping_pong || choice.kind == KernelKind::stream_k)) continue;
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

/// The quickest choice within `most_bytes` of workspace. It is one of those that keep their runs short, if any do.
GemmChoice quickest(const GemmShape& shape, const GpuModel& gpu, std::size_t most_bytes) {
  return std::ranges::min(gemm_choices(shape, gpu), {}, [&](const GemmChoice& choice) {
    const Schedule schedule = schedule_of(choice, shape, gpu);
    const int run_steps = std::min(ceil_div(schedule.k_steps, choice.tiling.splits), schedule.stream_k.run_steps);
    return std::tuple(partial_bytes(schedule) > most_bytes, run_steps > most_run_steps(shape, gpu),
                      estimate_microseconds(choice, shape, gpu));
  });
}

}  // namespace

int resident_clusters(const Tiling& tiling, const GemmShape& shape, const GpuModel& gpu) {
  const int size = tiling.cluster_blocks();
  return std::min(gpu.clusters.at(size), std::max(shape.sms, 2) / size);
}

std::string_view kernel_prefix(KernelKind kind) {
  if (kind == KernelKind::ping_pong) return ping_pong_name;
  if (kind == KernelKind::stream_k) return stream_k_name;
  return kind == KernelKind::dense ? dense_name : split_name;
}

std::string GemmChoice::text() const {
  const std::string pieces =
      cut.long_pieces > 0 ? fmt::format(" in {}{}", cut.long_pieces, cut.has_short_piece ? "+1" : "") : "";
  return fmt::format("{} {} {}x{} {}x{}x{}{}{}", kernel_prefix(kind), transposed ? "b*a" : "a*b", tiling.rows,
                     tiling.columns, tiling.down, tiling.across, tiling.splits, pieces, in_step ? " in step" : "");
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
    add(KernelKind::stream_k, stream_k_forms, transposed);
    add(KernelKind::stream_k, transposed_stream_k_forms, transposed);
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
  if (choice.kind != KernelKind::dense) schedule.halved_tiles = 0;
  schedule.clusters = persistent ? std::min(resident, schedule.items()) : schedule.items();
  // With few rows, memory sets the pace, and the held steps would only end later.
  schedule.staggers = persistent && std::min(shape.m, shape.n) > Hopper::rows;
  if (choice.kind == KernelKind::stream_k) {
    StreamK& stream_k = schedule.stream_k;
    stream_k = plan_stream_k(choice.cut, {schedule.order.count() % resident, schedule.k_steps, resident, store_steps});
    stream_k.run_steps = most_run_steps(shape, gpu);
    schedule.clusters = std::min(resident, std::max(schedule.items(), stream_k.all_pieces()));
  }
  if (choice.in_step) schedule.permutation = permute_by_gpc(schedule.clusters);
  return schedule;
}

std::size_t partial_bytes(const Schedule& schedule) {
  const StreamK& stream_k = schedule.stream_k;
  const int carries = schedule.k_steps > stream_k.run_steps ? schedule.clusters : 0;
  return sizeof(float) * (stream_k.stored_pieces() + carries) * schedule.tiling.cluster_rows() *
         schedule.tiling.cluster_columns();
}

std::size_t most_partial_bytes(GemmShape shape, const GpuModel& gpu) {
  shape.sms = gpu.sms();
  const GemmChoice best = quickest(shape, gpu, std::numeric_limits<std::size_t>::max());
  // On fewer SMs, a long sum may need room to carry its runs, although the whole GPU would split it.
  const bool may_carry =
      shape.is_16_bit && gpu.capabilities().has_wgmma && ceil_div(shape.k, Hopper::depth) > most_run_steps(shape, gpu);
  const std::size_t carries = sizeof(float) * gpu.sms() * wide_tiling.rows * wide_tiling.columns;
  return std::max(partial_bytes(schedule_of(best, shape, gpu)), may_carry ? carries : 0);
}

GemmChoice choose_gemm(const GemmShape& shape, const GpuModel& gpu) {
  return quickest(shape, gpu,
                  shape.sms < gpu.sms() ? most_partial_bytes(shape, gpu) : std::numeric_limits<std::size_t>::max());
}

}  // namespace tileweft::detail::dense
