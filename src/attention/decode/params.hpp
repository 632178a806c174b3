#pragma once

#include <bit>
#include <string>
#include <string_view>

#include "attention/common/setting.hpp"
#include "attention/kv_cache/cache.hpp"
#include "attention/mixed/costs.hpp"
#include "runtime/driver/tier.hpp"
#include "tileweft/detail/hardware_types.hpp"

// What the host and the decode kernels agree on. Decode is split-KV attention, as in Flash-Decoding.
//
// The *rows* of a KV head are the queries that read it: each query head of its group, for each token in turn. A work
// *item* is what a block multiplies at once: some 16-row tiles of those rows, for some adjacent KV heads of one
// sequence. An item goes through its keys in *steps* of 32. The keys and values of one head in one step are a *KV
// block*. A *split* is the range of an item's steps that one thread block takes.

namespace tileweft::detail::attention {

/// What a kernel is compiled for, besides its element type. Smaller heads are padded with zeros as they load.
struct DecodeForm {
  static constexpr int tile_rows = 16;
  static constexpr int step_keys = warp_size;

  int size;       ///< The head size, of both keys and values.
  int consumers;  ///< Warps that compute.
  int loaders;    ///< Warps that load.
  int stages;     ///< KV blocks in the ring. A multiple of both warp counts, so a stage always has the same warps.
  Tier tier = Tier::sm90;
  /// Whether each sequence has its own number of queries, and so its own shape of item. Such a form also takes
  /// `cu_seqlens_k` and either anchor, and uses `wgmma` for large items. The plain form starts sooner.
  bool mixes = false;

  /// There is a step even if there are no keys.
  static constexpr int steps_for(int keys) {
    return static_cast<int>((std::max(keys, 1) + step_keys - 1U) / step_keys);
  }

  /// The floats in a row of partial results: see `Partial`.
  [[nodiscard]] constexpr int row_floats() const { return size + 8; }

  /// Whether an item that has a warpgroup's worth of tiles is multiplied with `wgmma`.
  [[nodiscard]] constexpr bool has_wgmma() const { return mixes && capabilities_of(tier).has_wgmma; }

  /// Whether the merge kernel starts early, by PDL. The main kernel then leaves room for it on every SM.
  [[nodiscard]] constexpr bool merges_beside() const { return capabilities_of(tier).has_pdl; }
  static constexpr int merge_threads = 128;
  [[nodiscard]] constexpr int merge_registers() const { return size == 256 ? 64 : 104; }
};

/// Each ring holds 128 KiB. With half of that, memory is idle for a tenth of the time. Two blocks would also fit on an
/// SM, and under PDL they would crowd onto the SMs that fall free first.
inline constexpr std::array decode_forms{DecodeForm{.size = 64, .consumers = 8, .loaders = 4, .stages = 16},
                                         DecodeForm{.size = 128, .consumers = 8, .loaders = 4, .stages = 8},
                                         DecodeForm{.size = 256, .consumers = 4, .loaders = 4, .stages = 4}};

/// The portable tier's forms fit in 99 KiB of shared memory.
inline constexpr std::array portable_decode_forms{
    DecodeForm{.size = 64, .consumers = 4, .loaders = 4, .stages = 8, .tier = Tier::sm80},
    DecodeForm{.size = 128, .consumers = 4, .loaders = 4, .stages = 4, .tier = Tier::sm80},
    DecodeForm{.size = 256, .consumers = 2, .loaders = 2, .stages = 2, .tier = Tier::sm80}};

/// The same forms, for any mix of queries.
template <const auto& Forms>
inline constexpr auto mixing_forms = [] {
  auto forms = Forms;
  for (DecodeForm& form : forms) form.mixes = true;
  return forms;
}();

/// Such as decode_sm90_bf16_d128, or decode_mixed_sm90_bf16_d128.
inline std::string kernel_name(std::string_view prefix, const DecodeForm& form, Half type) {
  return std::string(prefix) + (form.mixes ? "_mixed_" : "_") + std::string(name_of(form.tier)) +
         (type == Half::f16 ? "_f16_d" : "_bf16_d") + std::to_string(form.size);
}

/// Such as decode_merge_sm90_d128.
inline std::string merge_kernel_name(std::string_view prefix, const DecodeForm& form) {
  return std::string(prefix) + (form.mixes ? "_merge_mixed_" : "_merge_") + std::string(name_of(form.tier)) + "_d" +
         std::to_string(form.size);
}

/// How a sequence is cut into items.
struct ItemShape {
  int rows = 0;       ///< The sequence's rows per KV head.
  int row_bits = 0;   ///< An item has 2^row_bits of those rows, or as many as are left.
  int tile_bits = 0;  ///< They lie in 2^tile_bits tiles.
  int head_bits = 0;  ///< An item has 2^head_bits KV heads.

  [[nodiscard]] constexpr int item_rows() const { return 1 << row_bits; }
  /// An item's rows in all its heads.
  [[nodiscard]] constexpr int lines() const { return item_rows() << head_bits; }

  /// A step costs 2^step_bits. Where shapes mix, the unit is the time to load a KV block. Multiplying eight tiles
  /// takes about twice that.
  [[nodiscard]] constexpr int step_bits(const DecodeForm& form) const {
    return form.mixes ? head_bits + (tile_bits == 3 ? 1 : 0) : 0;
  }
  /// The cost of starting and ending an item.
  [[nodiscard]] constexpr int fixed_cost(const DecodeForm& form) const {
    if (form.mixes) return 2 + lines() / DecodeForm::tile_rows;
    return head_bits == 0 ? 2 : 1;
  }
  [[nodiscard]] constexpr int cost(int steps, const DecodeForm& form) const {
    return (steps << step_bits(form)) + fixed_cost(form);
  }
};

/// How a problem is cut into items and blocks.
struct DecodeLayout {
  Divisor group{1};  ///< Query heads per KV head.
  Divisor heads{1};  ///< KV heads.
  int most_head_bits = 0;
  ItemShape shape = {};    ///< For the longest sequence that there can be. No item has more lines.
  int items = 0;           ///< In that sequence.
  std::int64_t reach = 0;  ///< How many keys its queries can see, counted back from the last.
  Divisor blocks{1};
  int least_share = 0;      ///< The least cost that is worth a block.
  int early_kv_blocks = 0;  ///< KV blocks prefetched into L2 while the previous kernel ends, one per consumer.

  /// An item has a consumer for each tile of each head.
  [[nodiscard]] constexpr ItemShape shape_for(int rows, const DecodeForm& form) const {
    const auto bits_for = [](int count) { return static_cast<int>(std::bit_width(std::max(count, 1) - 1U)); };
    const int row_bits = bits_for(std::min(rows, form.consumers * DecodeForm::tile_rows));
    const int tile_bits = std::max(row_bits - bits_for(DecodeForm::tile_rows), 0);
    return {rows, row_bits, tile_bits, std::min(most_head_bits, bits_for(form.consumers) - tile_bits)};
  }
  [[nodiscard]] constexpr int items_of(const ItemShape& own) const {
    return (heads.value() >> own.head_bits) * ((own.rows + own.item_rows() - 1) >> own.row_bits);
  }

  /// A block's share of a `total` cost if all blocks take the same, and the largest share that is allowed.
  [[nodiscard]] constexpr int even_share(int total) const {
    return std::max(blocks.divide(total + blocks.value() - 1), least_share);
  }
  [[nodiscard]] constexpr int largest_share(int total) const { return even_share(total) + even_share(total) / 16; }

  /// For `count` items of equal `cost`: a share made of whole items, or 0 if that would exceed `largest_share`.
  [[nodiscard]] constexpr int whole_share(int count, int cost) const {
    const int share = blocks.divide(count + blocks.value() - 1) * cost;
    return share <= largest_share(count * cost) ? share : 0;
  }

  /// The workspace has this many slots, each for the partial result of one split: see `Item`.
  [[nodiscard]] constexpr int slots() const { return 2 * blocks.value(); }
};

/// Where the items lie on the scheduler's line, if no length lies on the device: see `SplitFinder`. The host then works
/// it out, which spares the kernel some 300 instructions before its first load.
struct KnownLine {
  int length = 0;  ///< 0 if the line is not known.
  Divisor share{1};
  Divisor room{1};         ///< The length of an item.
  Divisor items{1};        ///< In a sequence.
  int position_steps = 0;  ///< If every item has blocks of its own, the steps of each. Otherwise 0.
  int seen = 0;            ///< How many keys the queries see between them.
  int end_key = 0;         ///< Where those keys end.

  /// Whether any item is split between blocks.
  [[nodiscard]] constexpr bool shares_items() const { return length == 0 || share.value() % room.value() != 0; }
};

/// A range of the steps of one item.
struct KvSplit {
  int sequence;
  int head;       ///< The item's first KV head.
  int row;        ///< The item's first row in each head.
  int first_key;  ///< Counted from the start of the tensor if there is a `cu_seqlens_k`.
  int keys;       ///< The number of keys from `first_key` on.
  int steps;      ///< At least 1, even if there are no keys.
  /// The thread blocks that have a split of this item.
  int first_block;
  int blocks;
  // Only for a form that `mixes`.
  int first_token;  ///< The sequence's first query within its layer.
  ItemShape shape;
};

/// A block's splits of the items that it shares with other blocks. Only its first and last items can be shared.
struct alignas(16) SharedSplits {
  std::array<KvSplit, 2> splits;
  int count;
};

struct DecodeParams {
  static constexpr std::string_view name = "decode";

  DecodeLayout layout;
  KnownLine line;
  float* partials;
  CachedKeys cache;
  AttentionSetting setting;
  RowSource q;
  bool o_is_aligned;
  SharedSplits* shared_splits;  ///< One for each block. Unused if the form `merges_beside`.
  Division division = {};
};

}  // namespace tileweft::detail::attention
