#pragma once

#include "attention/common/head_tile.hpp"
#include "attention/decode/params.hpp"
#include "kernels/mainloop/pipeline.hpp"

namespace tileweft::detail::attention {

/// A decode block's shared memory.
template <DecodeForm Form>
struct DecodeBuffers {
  using Ring = Pipeline<Form.stages>;

  struct KvBlock {
    HeadTile<DecodeForm::step_keys, Form.size> keys;
    HeadTile<DecodeForm::step_keys, Form.size> values;
  };

  /// A consumer warp's private buffer. It holds the warp's queries, and later its partial results.
  union WarpBuffer {
    HeadTile<DecodeForm::tile_rows, Form.size, line_bytes> queries;
    std::array<std::array<float, Form.row_floats()>, DecodeForm::tile_rows> partials;
  };

  std::array<KvBlock, Form.stages> kv_blocks;
  std::array<WarpBuffer, Form.consumers> warp_buffers;
  Ring ring;
  std::array<bool, Form.stages> lacks_page;

  /// The first buffer of the consumers that share a tile of a head. Their buffers, `sharers` of them, are adjacent.
  TILEWEFT_DEVICE WarpBuffer* warp_buffers_for(int head, int tile, const ItemShape& shape) {
    return &warp_buffers[((head << shape.tile_bits) + tile) * sharers(shape)];
  }
  TILEWEFT_DEVICE static int sharers(const ItemShape& shape) {
    return Form.consumers >> (shape.head_bits + shape.tile_bits);
  }

  /// The stage and phase of the ring for the thread block's nth KV block. Within a step, KV blocks go head by head.
  TILEWEFT_DEVICE static Ring::Cursor place_of(unsigned kv_block) {
    return {static_cast<int>(kv_block % Form.stages), static_cast<int>(kv_block / Form.stages % 2)};
  }
};

/// What a consumer warp does in an item. The consumers of one *team* read the same KV blocks, each with its own tile
/// of rows. The teams take KV blocks round-robin, so each team stays with one head.
struct ConsumerRole {
  int tile;
  int team;
  int teams;
  int head;  ///< Counted from the item's first head.

  TILEWEFT_DEVICE static ConsumerRole of(int warp, int consumers, const ItemShape& shape) {
    const int team = warp >> shape.tile_bits;
    return {warp & ((1 << shape.tile_bits) - 1), team, consumers >> shape.tile_bits,
            team & ((1 << shape.head_bits) - 1)};
  }
};

}  // namespace tileweft::detail::attention
