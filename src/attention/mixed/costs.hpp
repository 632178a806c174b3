#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/arithmetic.hpp"

// Whether the forward kernel or the decode kernel is quicker for some sequences. The host asks when it knows the
// lengths, and the decode kernel when they lie on the device. The arithmetic is in integers, so that every warp gets
// the same answer.

namespace tileweft::detail::attention {

/// What some sequences would give each kernel to do.
struct Workload {
  // For the decode kernel.
  int items = 0;
  int kv_blocks = 0;
  // For the forward kernel.
  int tiles = 0;
  int tile_blocks = 0;   ///< The KV blocks of all tiles.
  int longest_tile = 0;  ///< The most KV blocks of one tile.

  constexpr void add(const Workload& other, int times = 1) {
    items += other.items * times;
    kv_blocks += other.kv_blocks * times;
    tiles += other.tiles * times;
    tile_blocks += other.tile_blocks * times;
    longest_tile = std::max(longest_tile, other.longest_tile);
  }
};

/// The forward kernel does more arithmetic in a given time. But it pads each query head to whole tiles, and gives all
/// of a tile's keys to one SM. The decode kernel packs heads together, and shares the keys evenly.
struct KernelCosts {
  int sms = 1;
  int query_heads = 0;
  Divisor tile_rows{1};
  Divisor tile_keys{1};    ///< In a KV block of the forward kernel.
  int band = 0;            ///< The most keys that the mask lets one tile see.
  bool is_causal = false;  ///< Whether a sequence's earlier tiles see fewer keys.

  // One SM's times, in nanoseconds.
  int item_ns = 0;
  int kv_block_ns = 0;
  int tile_ns = 0;
  int tile_block_ns = 0;

  /// For a sequence whose `queries` see `keys` between them, and which the decode kernel would take as `items` of
  /// `item_blocks` KV blocks each.
  [[nodiscard]] constexpr Workload of_sequence(int queries, int keys, int items, int item_blocks) const {
    const auto blocks_for = [&](int seen) { return tile_keys.divide(std::max(std::min(seen, band), 1) - 1) + 1; };
    const int tiles = query_heads * (tile_rows.divide(queries - 1) + 1);
    const int hidden = is_causal ? std::max(std::min(queries - tile_rows.value(), keys), 0) / 2 : 0;
    return {items, items * item_blocks, tiles, tiles * blocks_for(keys - hidden), blocks_for(keys)};
  }

  [[nodiscard]] constexpr bool prefers_forward(const Workload& work) const {
    constexpr int merge_ns = 2000;
    if (work.tiles == 0) return false;
    const int waves = ceil_div(work.tiles, sms);
    const std::int64_t blocks = std::max(waves * (work.tile_blocks / work.tiles), work.longest_tile);
    const std::int64_t forward_ns = blocks * tile_block_ns + std::int64_t{waves} * tile_ns;
    // An SM's share usually ends within an item, so it starts one item more than the mean.
    return (forward_ns - item_ns - merge_ns) * sms <=
           std::int64_t{work.kv_blocks} * kv_block_ns + std::int64_t{work.items} * item_ns;
  }
};

/// How a call that launches both kernels divides its sequences. The *long* sequences, of `least_queries` or more, go to
/// the forward kernel if it is quicker for all of them together. The decode kernel takes the rest.
struct Division {
  static constexpr int none = INT32_MAX;

  int least_queries = none;
  KernelCosts costs = {};
  /// Where the decode kernel tells the forward kernel which sequences it has left: `least_queries`, or `none`.
  int* verdict = nullptr;
};

}  // namespace tileweft::detail::attention
