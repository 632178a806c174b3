#include <bit>

#include "gemm/grouped/kernel/listing.hpp"
#include "kernels/describe.hpp"
#include "moe/slots.hpp"
#include "tileweft/detail/ptx/compare.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::moe {
namespace {

/// A block takes its slots in *rounds*, one for each thread, and thread e also looks after expert e. A slot's row is
/// its expert's first of the round, plus the expert's slots in lower warps and in lower lanes. No atomic decides an
/// order. Block 0 lists the groups.
template <int Threads>
struct SortSlots {
  using Params = SortParams;
  static constexpr int threads = Threads;
  static constexpr int warps = threads / warp_size;
  static constexpr int blocks_per_sm = 1;
  using Scan = grouped::BlockScan<threads>;

  /// An expert's slots in this round: a byte for each warp.
  struct alignas(std::min(warps, 16)) Counts {
    std::array<std::uint32_t, warps / 4> words;

    /// Of the lowest `count` warps.
    [[nodiscard]] TILEWEFT_DEVICE int sum(int count = warps) const {
      const Counts own = *this;
      std::uint32_t total = 0;
      TILEWEFT_UNROLL
      for (int i = 0; i < warps / 4; ++i) {
        // The product's highest byte adds up those of the word that the factor selects.
        const auto left_out = static_cast<unsigned>(4 - std::min(count - 4 * i, 4));
        if (count > 4 * i) total += own.words[i] * (0x0101'0101U << 8 * left_out) >> 24U;
      }
      return static_cast<int>(total);
    }
  };

  struct Shared {
    std::array<Counts, threads> counts;
    std::array<int, threads> first_rows;
    Scan::Shared warp_sums;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int own = ptx::thread_index();
    const int experts = params.slots.experts;
    const int first = ptx::block_index() * params.block_slots;
    const int count = std::min(params.block_slots, params.slots.count() - first);
    grouped::GroupRows rows{};
    int next_row = 0;
    int done = 0;
    TILEWEFT_NO_UNROLL
    do {
      shared.counts[own] = {};
      const bool exists = own < count - done;
      const int slot = exists ? first + done + own : 0;
      const int token = params.top_k.divide(slot);
      ptx::sync_block();
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
      const int expert = exists ? params.slots.expert_of(token, slot - token * params.top_k.value()) : elsewhere;
      const int in_lower_lanes = count_in_warp(shared, expert);
      ptx::sync_block();
      const int in_round = shared.counts[own].sum();
      if (!params.only_counts) {
        if (done == 0) next_row = find_first_row(params, shared, in_round, rows);
        shared.first_rows[own] = next_row;
        ptx::sync_block();
        const int row = expert < 0
                            ? expert
                            : shared.first_rows[expert] + shared.counts[expert].sum(own / warp_size) + in_lower_lanes;
        if (exists) params.sorting.row_of_slot[slot] = row;
        if (row >= 0) params.sorting.token_of_row[row] = token;
      }
      next_row += in_round;
      done += threads;
      ptx::sync_block();
    } while (done < count);
    if (params.only_counts) {
      if (own < experts) params.counts[ptx::block_index() * experts + own] = next_row;
    } else if (ptx::block_index() == 0) {
      const grouped::GroupList& list = params.sorting.list;
      if (own < experts) list.rows[own] = rows;
      if (own == experts - 1) list.rows[experts] = {rows.end, rows.end};
      Scan tiles(shared.warp_sums);
      grouped::list_row_tiles(list, tiles, own, rows);
    }
  }

 private:
  /// Warp-wide: enters the warp's counts, and returns the lower lanes that have this expert. A vote for each bit is
  /// quicker than the instruction that matches values.
  TILEWEFT_DEVICE static int count_in_warp(Shared& shared, int expert) {
    std::uint32_t alike = ptx::lanes_with(expert >= 0);
    if (alike == 0) return 0;
    TILEWEFT_UNROLL
    for (unsigned bit = 1; bit < unsigned{threads}; bit *= 2) {
      const bool is_set = (static_cast<unsigned>(expert) & bit) != 0;
      const std::uint32_t set = ptx::lanes_with(is_set);
      alike &= is_set ? set : ~set;
    }
    const int lower = std::popcount(alike & ((1U << static_cast<unsigned>(ptx::lane_index())) - 1));
    if (expert >= 0 && lower == 0)
      reinterpret_cast<std::uint8_t*>(&shared.counts[expert])[ptx::thread_index() / warp_size] = std::popcount(alike);
    return lower;
  }

  /// Block-wide: sets the `rows` of this thread's expert, and returns the first that this block fills.
  TILEWEFT_DEVICE static int find_first_row(const Params& params, Shared& shared, int in_round,
                                            grouped::GroupRows& rows) {
    const int expert = ptx::thread_index();
    int total = params.counts == nullptr ? in_round : 0;
    int in_earlier_blocks = 0;
    constexpr int depth = 32;  // Loads in flight.
    const int blocks = params.counts != nullptr && expert < params.slots.experts ? ptx::block_count() : 0;
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < blocks; first += depth) {
      TILEWEFT_UNROLL
      for (int i = 0, block = first; i < depth; ++i, ++block) {
        const int count = block < blocks ? params.counts[block * params.slots.experts + expert] : 0;
        total += count;
        in_earlier_blocks += block < ptx::block_index() ? count : 0;
      }
    }
    const int begin = Scan(shared.warp_sums).before(total);
    rows = {begin, begin + total};
    return begin + in_earlier_blocks;
  }
};

const KernelTable table{describe<SortSlots<SortParams::few_threads>>(SortParams::kernel(SortParams::few_threads)),
                        describe<SortSlots<SortParams::most_threads>>(SortParams::kernel(SortParams::most_threads))};

}  // namespace
}  // namespace tileweft::detail::moe
