#pragma once

#include "kernels/epilogue/partials.hpp"
#include "kernels/epilogue/store.hpp"

namespace tileweft::detail {

/// The epilogue for a `StreamKScheduler`. It adds up the runs of a piece and the pieces of a tile, in an order that the
/// schedule fixes, and stores the tiles that it completes. Each warp deals only with its own accumulator.
///
/// `params.partials` holds an accumulator for each warp of each block of a cluster: first for every stored piece, and
/// then for every cluster, to carry a sum from run to run.
template <class Shape, class Params>
class StreamKEpilogue : public AnyOrderStoreEpilogue<Shape, Params> {
  using Store = AnyOrderStoreEpilogue<Shape, Params>;
  using Partial = PartialSums<Shape::columns / 2>;

 public:
  TILEWEFT_DEVICE StreamKEpilogue(const Params& params, auto& shared, int warp)
      : Store(params, shared, warp), warp_(warp) {}

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    const Matrix& output = this->store().output.matrix;
    if (row >= output.rows || tile.column >= output.columns) return;
    const Schedule& schedule = this->params_.mainloop.schedule;
    const StreamK& stream_k = schedule.stream_k;
    const bool is_shared = tile.number < stream_k.tiles;
    const int piece = is_shared ? stream_k.piece_steps.divide(tile.k_begin) : 0;
    const int begin = piece * stream_k.piece_steps.value();
    const int end = is_shared ? std::min(begin + stream_k.piece_steps.value(), schedule.k_steps) : schedule.k_steps;

    const int carry = stream_k.stored_pieces() + ptx::cluster_index();
    if (tile.k_begin > begin) partial(carry).add_to(accumulator.values);
    if (tile.k_end < end || (is_shared && stream_k.needs_fix_up()))
      return partial(tile.k_end < end ? carry : piece * stream_k.tiles + tile.number).store(accumulator.values);
    if (is_shared &&
        !partial(tile.number).meet(accumulator.values, piece & 1, 2, this->params_.counters[place_of(tile.number)]))
      return;
    Store::write(accumulator, tile, row);
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE int place_of(int slot) const {
    const int blocks = this->params_.mainloop.schedule.tiling.tiles_per_cluster();
    return (slot * blocks + ptx::block_in_cluster()) * Shape::consumer_warps + warp_;
  }
  [[nodiscard]] TILEWEFT_DEVICE Partial partial(int slot) const { return {this->params_.partials, place_of(slot)}; }

  int warp_;
};

}  // namespace tileweft::detail
