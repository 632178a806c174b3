#pragma once

#include "kernels/gemm_loop_sm90.hpp"
#include "kernels/store_sink.hpp"

namespace tileweft::detail {

/// The sink of a cluster that computes one cell and ends. If K is split, every warp leaves its slab in shared memory,
/// where the stages were, and the splits deal the tile's slabs between them: each is summed, in order of K, by one
/// warp, which then stores it. So splitting K needs no workspace and no second kernel.
///
/// The block's other warps must call `meet` once, and all must end with `meet` again, so that no block leaves while
/// another is reading its slabs.
class ClusterSink {
 public:
  template <class Ring>
  TILEWEFT_DEVICE ClusterSink(const StoreParams& params, const LoopParams& loop, Ring& ring, int warp)
      : loop_(loop), reused_(reinterpret_cast<Reused&>(ring)), store_(params, reused_.strips[warp]), warp_(warp) {
    static_assert(sizeof(Reused) <= sizeof(Ring));
  }

  TILEWEFT_DEVICE static void meet(const LoopParams& loop) {
    if (loop.schedule.tiling.splits > 1) ptx::sync_cluster_shared();
  }

  template <int Columns>
  TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
    ptx::sync_named(1, Hopper::consumer_warps * warp_size);  // The other warpgroup may still be reading the stages.
    if (loop_.schedule.tiling.splits == 1 || combine(slab)) store_.write<true>(slab, tile, row);
  }

  TILEWEFT_DEVICE static void finish() { StoreSink<Tier::sm90>::finish(); }

 private:
  using Quad = Packed<DType::f32, 4>;

  /// Adding up wider tiles takes longer than they gain.
  static constexpr int widest = 128;

  struct Reused {
    Strips strips;
    std::array<Quad, Hopper::rows * widest / 4> slabs;
  };

  /// Returns whether this warp is the one that holds the sum.
  template <int Columns>
  TILEWEFT_DEVICE bool combine(Slab<Columns>& slab) const {
    static_assert(Columns <= widest);
    constexpr int quads = Columns / 8;
    const Tiling& tiling = loop_.schedule.tiling;
    const int own_split = seat_of(loop_).split;
    const bool sums_up = warp_ * tiling.splits / Hopper::consumer_warps == own_split;
    // The first two terms of a sum commute, so either may stay in registers.
    const bool keeps = sums_up && own_split < 2;
    Quad* own = &reused_.slabs[warp_ * quads * warp_size + ptx::lane_index()];
    if (!keeps) {
      TILEWEFT_UNROLL
      for (int i = 0; i < quads; ++i) Quad::store(reinterpret_cast<std::byte*>(own + i * warp_size), &slab.sums[4 * i]);
      slab.sums = {};
    }
    meet(loop_);
    if (!sums_up) return false;

    // Narrow slabs are fetched from several splits at once, since each round trip takes a fifth of a microsecond.
    constexpr int at_once = std::max(16 / quads, 1);
    const int first_block = ptx::block_in_cluster() & (tiling.cell_tiles() - 1);
    TILEWEFT_NO_UNROLL
    for (int first = keeps ? 1 : 0; first < tiling.splits; first += at_once) {
      TILEWEFT_UNROLL
      for (int term = first; term < first + at_once; ++term) {
        const int split = keeps && term == 1 ? 1 - own_split : std::min(term, tiling.splits - 1);
        const std::byte* theirs =
            ptx::in_block(reinterpret_cast<const std::byte*>(own), first_block + split * tiling.cell_tiles());
        TILEWEFT_UNROLL
        for (int i = 0; i < quads; ++i) {
          const Quad quad =
              at_once == 1 || term < tiling.splits ? Quad::load(theirs + i * warp_size * sizeof(Quad)) : Quad{};
          TILEWEFT_UNROLL
          for (int j = 0; j < 4; ++j) slab.sums[4 * i + j] += quad[j];
        }
      }
    }
    return true;
  }

  const LoopParams& loop_;
  Reused& reused_;
  StoreSink<Tier::sm90> store_;
  int warp_;
};

}  // namespace tileweft::detail
