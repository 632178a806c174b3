#include "moe/sort.hpp"

#include <span>

#include "gemm/grouped/steps.hpp"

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

Sorting sort_slots(Scratch& scratch, const Slots& slots, int tile_rows) {
  const int count = slots.count();
  const Sorting sorting{grouped::take_list(scratch, slots.experts, count, tile_rows), scratch.take<int>(count),
                        scratch.take<int>(count)};
  int* const counts = scratch.take<int>(std::int64_t{SortParams::most_blocks} * slots.experts);
  if (scratch.is_rehearsal()) return sorting;
  if (!scratch.is_on_gpu()) {
    sort_on_cpu(slots, sorting);
    return sorting;
  }
  // Up to this many slots, one block is quicker than two launches.
  constexpr int lone_block_slots = 1024;
  const Queue& queue = scratch.queue();
  const int blocks =
      count <= lone_block_slots ? 1 : std::min({ceil_div(count, 512), SortParams::most_blocks, queue.processors});
  SortParams params{slots,   Divisor(slots.top_k()),
                    sorting, round_up(ceil_div(count, blocks * SortParams::warps), warp_size),
                    counts,  true};
  const Grid grid{.blocks = blocks, .dependent = true, .shared_bytes = SortParams::warps * (slots.experts + 1) * 4};
  if (blocks > 1) queue.launch("sort_slots", grid, params);
  params.only_counts = false;
  queue.launch("sort_slots", grid, params);
  return sorting;
}

}  // namespace tileweft::detail::moe
