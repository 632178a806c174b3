#include <bit>

#include "gemm/grouped/kernel/listing.hpp"
#include "kernels/describe.hpp"
#include "moe/slots.hpp"
#include "tileweft/detail/ptx/compare.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/moe.hpp"

namespace tileweft::detail::moe {
namespace {

/// Each warp walks its run twice: to count its slots of each expert, and to give them their rows. Between the two, a
/// thread for each expert turns the counts into first rows, and block 0 lists the groups. No atomic decides an order.
struct SortSlots {
  using Params = SortParams;
  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = 1;
  using Scan = grouped::BlockScan<threads>;

  struct Shared {
    Scan::Shared warp_sums;
    std::array<int, std::size_t{Params::warps} * max_experts> counts;  ///< [warps, experts].
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int experts = params.slots.experts;
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    int* const counts = shared.counts.data() + warp * experts;
    for (int expert = ptx::lane_index(); expert < experts; expert += warp_size) counts[expert] = 0;
    ptx::sync_warp();
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    walk(params, counts, warp, [](int /*slot*/, int /*token*/, int /*place*/) {});
    ptx::sync_block();
    if (params.only_counts) {
      for (int expert = ptx::thread_index(); expert < experts; expert += threads)
        params.counts[ptx::block_index() * experts + expert] = start_warps(shared, experts, expert, 0);
      return;
    }
    find_first_rows(params, shared);
    ptx::sync_block();
    walk(params, counts, warp, [&](int slot, int token, int row) {
      params.sorting.row_of_slot[slot] = row;
      if (row >= 0) params.sorting.token_of_row[row] = token;
    });
  }

 private:
  /// Warp-wide: calls `visit(slot, token, place)` for each slot of the run. `place` is the expert's count, which then
  /// rises by one, or else `elsewhere` or `invalid`.
  TILEWEFT_DEVICE static void walk(const Params& params, int* counts, int warp, const auto& visit) {
    constexpr int depth = 4;  // Loads in flight.
    const int lane = ptx::lane_index();
    const std::int64_t begin = std::int64_t{ptx::block_index() * Params::warps + warp} * params.run;
    const auto end = static_cast<int>(std::min<std::int64_t>(begin + params.run, params.slots.count()));
    TILEWEFT_NO_UNROLL
    for (auto first = static_cast<int>(std::min<std::int64_t>(begin, end)); first < end; first += depth * warp_size) {
      std::array<int, depth> experts{};
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        const int slot = first + i * warp_size + lane;
        const int token = params.top_k.divide(slot);
        experts[i] = slot < end ? params.slots.expert_of(token, slot - token * params.top_k.value()) : elsewhere;
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (first + i * warp_size >= end) break;
        const int slot = first + i * warp_size + lane;
        const int expert = experts[i];
        const std::uint32_t alike = ptx::matching_lanes(expert);
        const int earlier = std::popcount(alike & ((1U << static_cast<unsigned>(lane)) - 1));
        const int place = expert < 0 ? expert : counts[expert] + earlier;
        ptx::sync_warp();
        if (expert >= 0 && earlier == 0) counts[expert] = place + std::popcount(alike);
        ptx::sync_warp();
        if (slot < end) visit(slot, params.top_k.divide(slot), place);
      }
    }
  }

  /// Replaces the warps' counts of an expert with their first rows, from `row` on. Returns the row after them.
  TILEWEFT_DEVICE static int start_warps(Shared& shared, int experts, int expert, int row) {
    TILEWEFT_UNROLL
    for (int warp = 0; warp < Params::warps; ++warp) {
      const int count = shared.counts[warp * experts + expert];
      shared.counts[warp * experts + expert] = row;
      row += count;
    }
    return row;
  }

  TILEWEFT_DEVICE static void find_first_rows(const Params& params, Shared& shared) {
    const grouped::GroupList& list = params.sorting.list;
    const int experts = params.slots.experts;
    Scan rows(shared.warp_sums);
    Scan tiles(shared.warp_sums);
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < experts; first += threads) {
      const int expert = first + ptx::thread_index();
      int total = 0;
      int in_earlier_blocks = 0;
      if (expert < experts && ptx::block_count() == 1) {
        TILEWEFT_UNROLL
        for (int warp = 0; warp < Params::warps; ++warp) total += shared.counts[warp * experts + expert];
      } else if (expert < experts) {
        TILEWEFT_UNROLL
        for (int block = 0; block < Params::most_blocks; ++block) {
          const int count = block < ptx::block_count() ? params.counts[block * experts + expert] : 0;
          total += count;
          in_earlier_blocks += block < ptx::block_index() ? count : 0;
        }
      }
      const int begin = rows.before(total);
      if (expert < experts) start_warps(shared, experts, expert, begin + in_earlier_blocks);
      if (ptx::block_index() > 0) continue;
      if (expert < experts) list.rows[expert] = {begin, begin + total};
      grouped::list_row_tiles(list, tiles, expert, {begin, begin + total});
    }
    if (ptx::block_index() == 0 && ptx::thread_index() == 0) list.rows[experts] = {rows.total(), rows.total()};
  }
};

const KernelTable table{describe<SortSlots>("sort_slots")};

}  // namespace
}  // namespace tileweft::detail::moe
