#include "moe/sort.hpp"

#include <span>

#include "gemm/grouped/steps.hpp"
#include "tileweft/moe.hpp"

namespace tileweft::detail::moe {
namespace {

void sort_on_cpu(const Slots& slots, const Sorting& sorting) {
  const auto expert_of = [&](int slot) { return slots.expert_of(slot / slots.top_k(), slot % slots.top_k()); };
  const std::span groups(sorting.list.rows, slots.experts + 1);
  std::ranges::fill(groups, grouped::GroupRows{});
  for (int slot = 0; slot < slots.count(); ++slot) {
    if (expert_of(slot) >= 0) ++groups[expert_of(slot)].end;
  }
  for (int row = 0; grouped::GroupRows& group : groups) row += std::exchange(group, {row, row}).end;
  for (int slot = 0; slot < slots.count(); ++slot) {
    const int expert = expert_of(slot);
    sorting.row_of_slot[slot] = expert < 0 ? expert : groups[expert].end++;
    if (expert >= 0) sorting.token_of_row[sorting.row_of_slot[slot]] = slot / slots.top_k();
  }
}

}  // namespace

Sorting sort_slots(Scratch& scratch, const Slots& slots, int tile_rows, int band_tiles) {
  const int count = slots.count();
  Sorting sorting{grouped::take_list(scratch, slots.experts, count, tile_rows), scratch.take<int>(count),
                  scratch.take<int>(count)};
  sorting.list.band_tiles = band_tiles;
  int* const counts = scratch.take<int>(std::int64_t{SortParams::most_blocks} * slots.experts);
  if (scratch.is_rehearsal()) return sorting;
  if (!scratch.is_on_gpu()) {
    sort_on_cpu(slots, sorting);
    return sorting;
  }
  static_assert(max_experts <= SortParams::most_threads);
  const Queue& queue = scratch.queue();
  const int threads =
      std::max(count, slots.experts) <= SortParams::few_threads ? SortParams::few_threads : SortParams::most_threads;
  const int rounds = std::max(ceil_div(count, threads), 1);
  const int block_rounds = ceil_div(rounds, std::min(SortParams::most_blocks, queue.processors));
  SortParams params{slots, Divisor(slots.top_k()), sorting, block_rounds * threads, rounds > 1 ? counts : nullptr,
                    true};
  const Grid grid{.blocks = ceil_div(rounds, block_rounds), .dependent = true};
  if (rounds > 1) queue.launch(SortParams::kernel(threads), grid, params);
  params.only_counts = false;
  queue.launch(SortParams::kernel(threads), grid, params);
  return sorting;
}

}  // namespace tileweft::detail::moe
