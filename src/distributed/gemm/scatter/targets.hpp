#pragma once

#include "distributed/gemm/scatter/params.hpp"
#include "kernels/tile/accumulator.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/reduce.hpp"

namespace tileweft::detail::distributed {

/// The addresses at which a lane stores its vectors of one accumulator, in this rank's term or in other ranks' heaps. A
/// warp stores a strip in *passes* of four rows. These are ordinary stores and not TMA, because an accumulator's rows
/// may have several owners, and because ordinary stores work over any link.
class ScatterTargets {
  using Destination = ScatterParams::Destination;
  static constexpr int vectors = Strip::vectors_per_line;
  static constexpr int lines_at_once = warp_size / vectors;

 public:
  static constexpr int passes = Hopper::warp_rows / lines_at_once;

  ScatterTargets() = default;

  /// For the first `columns` columns of the accumulator whose top left element is at `corner`.
  TILEWEFT_DEVICE ScatterTargets(const ScatterParams& params, Coordinates corner, int columns, int element_bytes) {
    const ScatterProtocol& protocol = params.protocol;
    const Matrix& term = params.term.matrix;
    const std::int64_t pitch = term.row_stride * element_bytes;
    const int own = opaque_lane();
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

  /// Makes `Count` passes, from pass `first` on, over the strip that starts at `column` of the accumulator.
  template <int Count>
  TILEWEFT_DEVICE void store(const ScatterParams& params, Strip& strip, int first, int column,
                             int element_bytes) const {
    const int own = opaque_lane();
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
  /// The offset in bytes from this rank's heap to the heap of `rank`.
  TILEWEFT_DEVICE static std::int64_t distance_to(const TransferParams& transfer, int rank) {
    return transfer.heap_of(rank) - transfer.call.world.own.heap;
  }

  int columns_ = 0;                          ///< Valid columns, counted from this lane's first.
  std::array<std::byte*, passes> places_{};  ///< By pass, for the first strip. Null past the last row.
};

}  // namespace tileweft::detail::distributed
