#pragma once

#include "kernels/tile/accumulator.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

namespace tileweft::detail {

/// Multiplies on Hopper's tensor cores, straight from shared memory. One `wgmma` covers 64 rows, 16 for each warp of a
/// warpgroup. `Warpgroups` share a tile, so a lone warpgroup with a tile of 128 rows keeps two accumulators per warp.
template <class TileShape, int Warpgroups = TileShape::rows / Hopper::short_rows>
class Wgmma {
 public:
  using Shape = TileShape;
  static constexpr int warps = Warpgroups * warps_per_warpgroup;
  static constexpr int accumulator_count = Shape::consumer_warps / warps;

  template <int Width>
  using Accumulators = std::array<AccumulatorFor<Shape::type, Width>, accumulator_count>;

  TILEWEFT_DEVICE explicit Wgmma(int warp)
      : first_row_(Warpgroups > 1 ? warp / warps_per_warpgroup * Hopper::short_rows : 0),
        warp_(warp % warps_per_warpgroup) {}

  /// The row of the tile at which this warp's accumulator `i` starts.
  [[nodiscard]] TILEWEFT_DEVICE int row_of(int i) const {
    return first_row_ + i * Hopper::short_rows + warp_ * Hopper::warp_rows;
  }

  /// Keeps the compiler from moving any use of the accumulators across this point.
  TILEWEFT_DEVICE static void pin(auto& accumulators) {
    TILEWEFT_UNROLL
    for (auto& accumulator : accumulators) ptx::pin(accumulator.values);
  }

  /// Starts adding a stage's products, and waits until the step before has been added.
  TILEWEFT_DEVICE void multiply(auto& accumulators, const Shape::Stage& stage) const {
    ptx::wgmma_fence();
    TILEWEFT_UNROLL
    for (int slice = 0; slice < Shape::slices; ++slice) {
      TILEWEFT_UNROLL
      for (int i = 0; i < accumulator_count; ++i) {
        multiply_slice(accumulators[i].values, stage.a.descriptor(first_row_ + i * Hopper::short_rows, slice),
                       stage.b.descriptor(0, slice));
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  /// Waits until every step has been added.
  TILEWEFT_DEVICE static void wait(auto& accumulators) {
    ptx::wgmma_wait<0>();
    pin(accumulators);
  }

 private:
  template <class Value, std::size_t Count>
  TILEWEFT_DEVICE static void multiply_slice(std::array<Value, Count>& values, std::uint64_t a, std::uint64_t b) {
    constexpr int width = 2 * Count;
    if constexpr (Shape::type == DType::i8) {
      ptx::wgmma_i8<width>(values, a, b);
    } else if constexpr (Shape::type == DType::f32) {
      ptx::wgmma_tf32<width>(values, a, b);
    } else {
      ptx::wgmma<width, Packed<Shape::type, 1>::half, Shape::a_major, Shape::b_major>(values, a, b, true);
    }
  }

  int first_row_;  ///< Of this warpgroup.
  int warp_;       ///< Within the warpgroup.
};

}  // namespace tileweft::detail
