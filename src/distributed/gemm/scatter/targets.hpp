#pragma once

#include "distributed/gemm/scatter/params.hpp"
#include "kernels/tile/accumulator.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/reduce.hpp"

namespace tileweft::detail::distributed {

/// Where a lane's vectors of one slab go: to this rank's term, or to other ranks' heaps. A warp stores a strip in
/// *passes* of four lines. The stores are ordinary ones, because a slab's rows may have several owners, and a link
/// takes them from any GPU.
class ScatterTargets {
  using Destination = ScatterParams::Destination;
  static constexpr int vectors = Strip::vectors_per_line;
  static constexpr int lines_at_once = warp_size / vectors;

 public:
  static constexpr int passes = Hopper::warp_rows / lines_at_once;

  /// Opaque, or the compiler would keep a dozen swizzled addresses in registers through the whole loop.
  TILEWEFT_DEVICE static int lane() { return ptx::opaque(ptx::lane_index()) & (warp_size - 1); }

  ScatterTargets() = default;

  /// For the first `columns` of the slab at `corner`.
  TILEWEFT_DEVICE ScatterTargets(const ScatterParams& params, Coordinates corner, int columns, int element_bytes) {
    const ScatterProtocol& protocol = params.protocol;
    const Matrix& term = params.term.matrix;
    const std::int64_t pitch = term.row_stride * element_bytes;
    const int own = lane();
    const int first = own % vectors * int{sizeof(Vector)} / element_bytes;
    columns_ = columns - first;
    int row = corner.outer + own / vectors;
    std::byte* place =
        term.data + (corner.batch * term.batch_stride + corner.inner + first) * element_bytes + row * pitch;
    TILEWEFT_UNROLL
    for (int pass = 0; pass < passes; ++pass, row += lines_at_once) {
      places_[pass] = row < protocol.rows ? place : nullptr;
      place = ptx::advance(place, lines_at_once * pitch);
      if (params.destination != Destination::pushes_to_owners || row >= protocol.rows) continue;
      const int owner = protocol.split.owner(row);
      places_[pass] += distance_to(protocol.transfer, owner) - protocol.split.begin(owner) * pitch;
    }
  }

  /// Makes `Count` passes, from `first` on, over a strip that starts at that column of the slab.
  template <int Count>
  TILEWEFT_DEVICE void store(const ScatterParams& params, Strip& strip, int first, int column,
                             int element_bytes) const {
    const int own = lane();
    const auto for_each_vector = [&](std::int64_t shift, const auto& action) {
      TILEWEFT_UNROLL
      for (int pass = first; pass < first + Count; ++pass) {
        if (column >= columns_ || places_[pass] == nullptr) continue;
        action(*reinterpret_cast<Vector*>(places_[pass] + shift + std::ptrdiff_t{column} * element_bytes),
               strip.vector(pass * lines_at_once + own / vectors, own % vectors));
      }
    };
    const auto assign = [](Vector& to, const Vector& value) { to = value; };
    if (params.destination < Destination::pushes_to_all) return for_each_vector(0, assign);
    const WorldHandle& world = params.protocol.transfer.call.world;
    TILEWEFT_NO_UNROLL
    for (int turn = world.rank; turn < world.rank + world.size; ++turn) {
      const std::int64_t shift = distance_to(params.protocol.transfer, turn < world.size ? turn : turn - world.size);
      if (element_bytes == 2 || params.destination == Destination::pushes_to_all) {
        for_each_vector(shift, assign);
      } else if (params.mainloop.keeps_integers) {
        for_each_vector(shift, [](Vector& to, const Vector& value) { ptx::add_integers(to, value); });
      } else {
        for_each_vector(shift, [](Vector& to, const Vector& value) { ptx::add_floats(to, value); });
      }
    }
  }

 private:
  /// From this rank's heap.
  TILEWEFT_DEVICE static std::int64_t distance_to(const TransferParams& transfer, int rank) {
    return transfer.heap_of(rank) - transfer.call.world.own.heap;
  }

  int columns_ = 0;                          ///< From this lane's first on.
  std::array<std::byte*, passes> places_{};  ///< In the first strip. They are null below the last row.
};

}  // namespace tileweft::detail::distributed
