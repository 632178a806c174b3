#pragma once

#include <bit>

#include "gemm/w4a16/kernel/block_position.hpp"
#include "gemm/w4a16/kernel/epilogue.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/exchange.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"

namespace tileweft::detail::w4a16 {

/// What a block's consumers need to know about its shared tiles, of which there are one or two.
struct Shares {
  struct Share {
    int first_block;
    int blocks;
    bool reduces;  ///< Whether this block does the tile's reduction. Set only if the form `polls`.
  };

  std::array<Share, 2> shares;

  Mbarrier ready;
};

/// The stream-K fix-up: reduces the partial accumulators of shared tiles, through the workspace. Every method is
/// warp-wide, and a warp deals only with its own warp tile. One of the blocks that share a tile adds up all their
/// pieces, in order of K.
///
/// With many tokens, the last block to finish does the reduction, and no block waits. But a fence, a counter and the
/// loads are then three round trips to L2, which take as long as a small GEMM.
///
/// With few tokens, the form `polls`: the last block to start does the reduction, and may safely wait for the others,
/// since they are running. While its consumers multiply, each block fills its part of the workspace with a sentinel,
/// and only then increments the tile's counter. So partial accumulators need no flag, and arrive in one round trip.
///
/// Volta has no `Mbarrier`, so there the block must synchronise after `prepare`.
template <W4Form Form>
class Combiner {
 public:
  using TileAccumulator = WarpAccumulator<Form.tokens>;

  /// Called by one warp at the start of the kernel.
  TILEWEFT_DEVICE static void prepare(const W4Params& params, Shares& shared) {
    const Work& work = params.work;
    const int block = BlockPosition<Form>(work).block;
    if (block >= work.sharers) return;
    const int first = work.first_tile_of(block);
    const int last = work.last_tile_of(block);
    if constexpr (polls) {
      const int used =
          std::min(ceil_div(static_cast<int>(params.output.matrix.rows), 2), Form.tokens / 2) * pair_vectors;
      ptx::wait_for_earlier_kernel();
      TILEWEFT_NO_UNROLL
      for (int tile = first; tile <= last; ++tile) {
        Vector* piece = params.partials + (block + tile) * piece_vectors;
        for (int i = ptx::lane_index(); i < used; i += warp_size)
          ptx::post(piece[i], {{sentinel, sentinel, sentinel, sentinel}});
      }
      ptx::sync_warp();
    }
    if (const int tile = first + ptx::lane_index(); tile <= last) {
      const auto [first_block, blocks] = work.blocks_of(tile);
      shared.shares[tile - first] = {first_block, blocks, polls && is_last(params.counters[tile], blocks)};
    }
    ptx::sync_warp();
    if constexpr (Form.capabilities().has_async_copy) {
      if (ptx::elect_one()) ptx::arrive(shared.ready);
    }
  }

  TILEWEFT_DEVICE Combiner(const W4Params& params, Shares& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  /// Takes the accumulator of a piece. Calls `finished(tile)` for each tile that this warp completes, with the whole
  /// tile's result in `accumulator`.
  template <class Finished>
  TILEWEFT_DEVICE void take(TileAccumulator& accumulator, int tile, const Finished& finished) const {
    const bool is_shared = tile < params_.work.shared_tiles;
    const Duties duties = is_shared ? submit(accumulator, tile) : Duties{.own = true, .kept = true};
    TILEWEFT_NO_UNROLL
    for (int back = duties.own ? 0 : 1; back < (duties.earlier ? 2 : 1); ++back) {
      if (is_shared) reduce(accumulator, tile - back, duties.kept && back == 0);
      finished(tile - back);
    }
  }

 private:
  /// Marks a word that has not been written yet. It is a NaN that `store_partial` never stores when polling.
  static constexpr std::uint32_t sentinel = ~0U;
  static constexpr bool polls = Form.polls();
  /// An *octet* is 8 tokens, of which a lane has two.
  static constexpr int octets = Form.tokens / 8;
  /// In the workspace, a piece is [tokens / 2][warp tiles][8] vectors, each of two tokens by two outputs.
  static constexpr int pair_vectors = quant::WeightTile::warp_tiles * 8;
  static constexpr int octet_vectors = 4 * pair_vectors;
  static constexpr int piece_vectors = octets * octet_vectors;

  /// The tiles that this warp must reduce now.
  struct Duties {
    /// Whether it reduces the current piece's tile.
    bool own = false;
    bool kept = false;     ///< Whether its piece of that tile stays in registers.
    bool earlier = false;  ///< Whether it reduces the tile of the block's first piece, now that the second is done.
  };

  TILEWEFT_DEVICE static bool is_last(int& counter, int count) {
    if (ptx::increment_global(counter) < count - 1) return false;
    counter = 0;
    return true;
  }

  [[nodiscard]] TILEWEFT_DEVICE BlockPosition<Form> position() const { return BlockPosition<Form>(params_.work); }

  /// The broadcasts show the compiler that the warp does not diverge. Otherwise the next piece's mainloop would take a
  /// tenth longer.
  [[nodiscard]] TILEWEFT_DEVICE Shares::Share share_of(int tile) const {
    const Shares::Share share = shared_.shares[tile - params_.work.first_tile_of(position().block)];
    return {ptx::broadcast(share.first_block, 0), ptx::broadcast(share.blocks, 0), ptx::all_lanes(share.reduces)};
  }

  /// This lane's first vector in a block's piece.
  [[nodiscard]] TILEWEFT_DEVICE Vector* place(int tile, int block) const {
    const int lane = ptx::lane_index();
    const int piece = position().side * params_.work.shared_pieces() + block + tile;
    return params_.partials + (piece * piece_vectors + lane % 4 * pair_vectors + warp_ * 8 + lane / 4);
  }

  /// The number of octets in which this lane's tokens may exist. The other octets are neither stored nor loaded, which
  /// saves most of a piece when there is one token.
  [[nodiscard]] TILEWEFT_DEVICE int own_octets() const {
    return polls ? ceil_div(static_cast<int>(params_.output.matrix.rows) - ptx::lane_index() % 4 * 2, 8) : octets;
  }

  TILEWEFT_DEVICE void store_partial(const TileAccumulator& accumulator, int tile) const {
    Vector* to = place(tile, position().block);
    TILEWEFT_UNROLL
    for (int i = 0; i < octets; ++i) {
      const auto word = [&](int j) {
        return std::min(std::bit_cast<std::uint32_t>(accumulator[4 * i + j]), polls ? sentinel - 1 : sentinel);
      };
      if (i < own_octets()) ptx::post(to[i * octet_vectors], {{word(0), word(1), word(2), word(3)}});
    }
  }

  [[nodiscard]] TILEWEFT_DEVICE Duties submit(const TileAccumulator& accumulator, int tile) const {
    if constexpr (Form.capabilities().has_async_copy) ptx::wait(shared_.ready, 0);
    ptx::sync_warp();
    const Shares::Share share = share_of(tile);
    // The first two terms of a sum commute, so either of the first two blocks may keep its piece in registers.
    const bool may_keep = position().block - share.first_block < 2;
    if constexpr (polls) {
      // A warp waits only once it has nothing more to store, so waits cannot form a chain.
      const bool is_last_piece = tile == params_.work.last_tile_of(position().block);
      const bool own = is_last_piece && share.reduces;
      if (!own || !may_keep) store_partial(accumulator, tile);
      return {own, may_keep,
              is_last_piece && tile > params_.work.first_tile_of(position().block) && share_of(tile - 1).reduces};
    } else {
      store_partial(accumulator, tile);
      ptx::sync_warp();
      const int warp_tile =
          (position().side * params_.work.shared_tiles + tile) * quant::WeightTile::warp_tiles + warp_;
      const bool reduces = ptx::lane_index() == 0 && is_last(params_.counters[warp_tile], share.blocks);
      ptx::sync_warp();
      return {ptx::count_lanes(reduces) > 0, may_keep};
    }
  }

  TILEWEFT_DEVICE void reduce(TileAccumulator& accumulator, int tile, bool kept) const {
    // As many loads are in flight together as registers allow.
    constexpr int together = octets > 8 ? octets / ceil_div(octets, 16) : 8;
    constexpr int run = std::min(octets, together);
    constexpr int terms = together / run;
    const Shares::Share share = share_of(tile);
    const int first = share.first_block;
    const int count = share.blocks;
    const int own = position().block - first;
    const Vector* start = place(tile, first);
    if (!kept) accumulator = {};
    TILEWEFT_NO_UNROLL
    for (int next = kept ? 1 : 0; next < count; next += terms) {
      TILEWEFT_UNROLL
      for (int begin = 0; begin < octets; begin += run) {
        const auto vectors = fetch<together>([&](int j) -> const Vector* {
          const int term = next + j / run;
          const int i = begin + j % run;
          if ((terms > 1 && term >= count) || i >= own_octets()) return nullptr;
          return start + (kept && term == 1 ? 1 - own : term) * piece_vectors + i * octet_vectors;
        });
        TILEWEFT_UNROLL
        for (int j = 0; j < 4 * together; ++j) {
          accumulator[4 * begin + j % (4 * run)] += std::bit_cast<float>(vectors[j / 4].words[j % 4]);
        }
      }
    }
    ptx::sync_warp();
  }

  /// Loads `Count` vectors from `address(0)` and so on, polling until none holds the sentinel. A null address gives
  /// zeros.
  template <int Count, class Address>
  TILEWEFT_DEVICE static std::array<Vector, Count> fetch(const Address& address) {
    std::array<Vector, Count> vectors{};
    while (true) {
      std::uint32_t highest = 0;
      TILEWEFT_UNROLL
      for (int j = 0; j < Count; ++j) {
        if (const Vector* from = address(j)) vectors[j] = ptx::peek(*from);
      }
      TILEWEFT_UNROLL
      for (int j = 0; j < 4 * Count; ++j) highest = std::max(highest, vectors[j / 4].words[j % 4]);
      if (!polls || ptx::all_lanes(highest != sentinel)) return vectors;
      ptx::before_peeking_again();
    }
  }

  const W4Params& params_;
  Shares& shared_;
  int warp_;
};

}  // namespace tileweft::detail::w4a16
