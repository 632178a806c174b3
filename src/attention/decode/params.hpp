#pragma once

#include <string>
#include <string_view>

#include "attention/common/setting.hpp"
#include "attention/kv_cache/cache.hpp"
#include "runtime/driver/tier.hpp"
#include "tileweft/detail/hardware_types.hpp"

// What the host and the decode kernels agree on.
//
// The *rows* of a head of the cache are the queries that read it, token by token. An *item* is what a block multiplies
// at once: some tiles of those rows, for some neighbouring heads of one sequence. It does so in *steps* of 32 keys. The
// keys and values of one head in one step are a *slab*.

namespace tileweft::detail::attention {

/// What a kernel is compiled for, beside its type. Smaller heads are padded with zeros as they load.
struct DecodeForm {
  static constexpr int tile_rows = 16;
  static constexpr int step_keys = warp_size;

  int size;       ///< Of both kinds of head.
  int consumers;  ///< Warps that compute.
  int loaders;    ///< Warps that fetch.
  int stages;     ///< Slabs in the ring. It is a multiple of both numbers of warps, so each stage keeps its own.
  Tier tier = Tier::sm90;

  /// There is a step even if there are no keys.
  static constexpr int steps_for(int keys) {
    return static_cast<int>((std::max(keys, 1) + step_keys - 1U) / step_keys);
  }

  /// Of a row of partial results.
  [[nodiscard]] constexpr int row_floats() const { return size + 8; }

  /// Whether the merging kernel starts while the main one runs, which then leaves it room on every SM.
  [[nodiscard]] constexpr bool merges_beside() const { return tier == Tier::sm90; }
  static constexpr int merge_threads = 128;
  [[nodiscard]] constexpr int merge_registers() const { return size == 256 ? 64 : 104; }
};

/// Each ring holds 128 KiB. Half of that leaves memory idle for a tenth of the time. It also lets two blocks fit on an
/// SM, and those of a dependent launch then crowd onto whichever are free first.
inline constexpr std::array decode_forms{DecodeForm{.size = 64, .consumers = 8, .loaders = 4, .stages = 16},
                                         DecodeForm{.size = 128, .consumers = 8, .loaders = 4, .stages = 8},
                                         DecodeForm{.size = 256, .consumers = 4, .loaders = 4, .stages = 4}};

/// These fit in 99 KiB.
inline constexpr std::array portable_decode_forms{
    DecodeForm{.size = 64, .consumers = 4, .loaders = 4, .stages = 8, .tier = Tier::sm80},
    DecodeForm{.size = 128, .consumers = 4, .loaders = 4, .stages = 4, .tier = Tier::sm80},
    DecodeForm{.size = 256, .consumers = 2, .loaders = 2, .stages = 2, .tier = Tier::sm80}};

/// Such as decode_sm90_bf16_d128.
inline std::string kernel_name(std::string_view prefix, const DecodeForm& form, Half type) {
  return std::string(prefix) + "_" + std::string(name_of(form.tier)) + (type == Half::f16 ? "_f16_d" : "_bf16_d") +
         std::to_string(form.size);
}

/// Such as decode_merge_sm90_d128.
inline std::string merge_kernel_name(std::string_view prefix, const DecodeForm& form) {
  return std::string(prefix) + "_merge_" + std::string(name_of(form.tier)) + "_d" + std::to_string(form.size);
}

/// How a problem is cut into items and blocks.
struct DecodeLayout {
  Divisor group{1};        ///< Heads of q for each of the cache.
  int rows = 0;            ///< Of a head.
  int tile_bits = 0;       ///< An item has 2^this tiles,
  int head_bits = 0;       ///< of 2^this heads,
  Divisor item_rows{1};    ///< and at most this many rows of each.
  Divisor head_items{1};   ///< The items that those heads need for all their rows.
  int items = 0;           ///< Of a sequence.
  std::int64_t reach = 0;  ///< The queries see so many keys, counted back from a sequence's last.
  Divisor blocks{1};
  int least_share = 0;      ///< The fewest steps that are worth a block.
  int early_kv_blocks = 0;  ///< That a block fetches into L2 while the earlier kernel ends. A consumer takes one.
  int item_steps = 0;       ///< What starting and ending an item costs.

  /// Of a line of `total` steps, what a block takes if all take the same, and the most that it may take.
  [[nodiscard]] constexpr int even_share(int total) const {
    return std::max(blocks.divide(total + blocks.value() - 1), least_share);
  }
  [[nodiscard]] constexpr int largest_share(int total) const { return even_share(total) + even_share(total) / 16; }

  /// For so many items of the same `weight`: a share of whole ones, or 0 if that would be too large.
  [[nodiscard]] constexpr int whole_share(int count, int cost) const {
    const int share = blocks.divide(count + blocks.value() - 1) * cost;
    return share <= largest_share(count * cost) ? share : 0;
  }

  /// For the partial results of shared items.
  [[nodiscard]] constexpr int slots() const { return 2 * blocks.value(); }
  [[nodiscard]] constexpr int slot_rows() const { return item_rows.value() << head_bits; }
};

/// Some steps of one item.
struct KvSplit {
  int sequence;
  int head;  ///< The first, of the cache.
  int row;   ///< The first, of each head.
  int first_key;
  int keys;   ///< From there on.
  int steps;  ///< There is one even if there are no keys.
  /// The blocks that have a piece of the item.
  int first_block;
  int blocks;
};

/// A block's pieces of the items that it shares, which can be only its first and its last.
struct alignas(16) SharedSplits {
  std::array<KvSplit, 2> splits;
  int count;
};

struct DecodeParams {
  static constexpr std::string_view name = "decode";

  DecodeLayout layout;
  float* partials;
  CachedKeys cache;
  AttentionSetting setting;
  RowSource q;
  bool o_is_aligned;
  SharedSplits* shared_splits;  ///< Of each block, unless the form `merges_beside`.
};

}  // namespace tileweft::detail::attention
