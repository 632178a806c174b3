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

  /// A consumer's own. It holds its queries, and then its results.
  union WarpBuffer {
    HeadTile<DecodeForm::tile_rows, Form.size, line_bytes> queries;
    std::array<std::array<float, Form.row_floats()>, DecodeForm::tile_rows> partials;
  };

  std::array<KvBlock, Form.stages> kv_blocks;
  std::array<WarpBuffer, Form.consumers> warp_buffers;
  Ring ring;
  std::array<bool, Form.stages> lacks_page;

  /// The consumers that have the same tile of the same head have their desks together.
  TILEWEFT_DEVICE WarpBuffer* warp_buffers_for(int head, int tile, const DecodeLayout& layout) {
    return &warp_buffers[((head << layout.tile_bits) + tile) * sharers(layout)];
  }
  TILEWEFT_DEVICE static int sharers(const DecodeLayout& layout) {
    return Form.consumers >> (layout.head_bits + layout.tile_bits);
  }

  /// Where the block's slab of that number goes. A step's slabs are numbered head by head.
  TILEWEFT_DEVICE static Ring::Cursor place_of(unsigned kv_block) {
    return {static_cast<int>(kv_block % Form.stages), static_cast<int>(kv_block / Form.stages % 2)};
  }
};

/// What a consumer does in every item. The consumers of one *turn* share each of its slabs, and have a tile each. The
/// turns take the slabs in rotation, so each keeps to one head.
struct ConsumerRole {
  int tile;
  int team;
  int teams;
  int head;  ///< Among the item's.

  TILEWEFT_DEVICE static ConsumerRole of(int warp, int consumers, const DecodeLayout& layout) {
    const int team = warp >> layout.tile_bits;
    return {warp & ((1 << layout.tile_bits) - 1), team, consumers >> layout.tile_bits,
            team & ((1 << layout.head_bits) - 1)};
  }
};

}  // namespace tileweft::detail::attention
