#pragma once

#include <string>

#include "gemm/grouped/groups.hpp"
#include "tileweft/detail/host_device.hpp"

namespace tileweft::detail::moe {

/// Stand for a slot's expert, or for its row.
inline constexpr int elsewhere = -1;  ///< Another rank has the expert.
inline constexpr int invalid = -2;    ///< The id names no expert.

/// The tokens' routes, as a rank with `experts` of them sees them. Slot j of token t is number t * top_k + j.
struct Slots {
  Matrix ids;
  Matrix weights;
  int first_expert;
  int experts;
  int all_experts;

  [[nodiscard]] constexpr int tokens() const { return static_cast<int>(ids.rows); }
  [[nodiscard]] constexpr int top_k() const { return static_cast<int>(ids.columns); }
  [[nodiscard]] constexpr int count() const { return tokens() * top_k(); }

  /// Among this rank's.
  [[nodiscard]] TILEWEFT_ANYWHERE int expert_of(int token, int slot) const {
    const int id = *reinterpret_cast<const int*>(ids.at(0, token, slot));
    if (id < 0 || id >= all_experts) return invalid;
    return id >= first_expert && id < first_expert + experts ? id - first_expert : elsewhere;
  }
};

/// The slots of this rank's experts as *rows* of the grouped GEMMs: sorted by expert, and then by their numbers.
struct Sorting {
  grouped::GroupList list;  ///< Its entry after the last group has no rows, and starts at their number.
  int* token_of_row;
  int* row_of_slot;

  /// The number of rows, in the memory of the list.
  [[nodiscard]] constexpr const int* rows() const { return &list.rows[list.groups].begin; }
};

/// A counting sort, in which each block takes `block_slots` consecutive slots. A block has a thread for each expert.
struct SortParams {
  static constexpr int few_threads = 256;
  static constexpr int most_threads = 1024;
  static constexpr int most_blocks = 64;  ///< Each block reads the counts of all.

  static std::string kernel(int threads) { return "sort_slots_" + std::to_string(threads); }

  Slots slots;
  Divisor top_k;
  Sorting sorting;
  int block_slots;
  int* counts;  ///< [blocks, experts], which a first launch fills. It is null if one block has a thread for each slot.
  bool only_counts;
};

}  // namespace tileweft::detail::moe
