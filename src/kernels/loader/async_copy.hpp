#pragma once

#include "kernels/loader/box_copy.hpp"

namespace tileweft::detail {

/// In the portable kernel, all consumer threads load a stage together.
using StageCopier = BoxCopier<Hopper::consumer_warps * warp_size>;

/// The portable kernel's loader of two plain matrices, by `cp.async`.
template <class Shape>
class AsyncCopyLoader {
 public:
  TILEWEFT_DEVICE AsyncCopyLoader(const auto& params, auto& /*shared*/) : mainloop_(params.mainloop) {}

  TILEWEFT_DEVICE static void wait_until_ready(const Tile& /*tile*/) {}

  TILEWEFT_DEVICE void load(const Tile& tile, const StageCopier& copier, const auto& for_each_step) const {
    for_each_step([&](Shape::Stage& stage, int step, bool is_wanted) {
      load_operand(stage.a, copier, mainloop_.a, {step * Shape::depth, tile.row, tile.batch}, is_wanted);
      load_operand(stage.b, copier, mainloop_.b, {step * Shape::depth, tile.column, tile.batch}, is_wanted);
    });
  }

  /// Starts loading one step of an operand, from the `corner` (k, row, batch).
  template <int Rows, Major Order>
  TILEWEFT_DEVICE static void load_operand(OperandTile<Rows, Order>& to, const StageCopier& copier,
                                           const OperandParams& from, Coordinates corner, bool is_wanted) {
    constexpr int element = size_of(Shape::type);
    corner.batch *= from.batch_step;
    if constexpr (Order == Major::k) {
      copier.load<Rows, element>(to.storage, 0, from.map, corner, is_wanted);
    } else {
      TILEWEFT_UNROLL
      for (int group = 0; group < Rows; group += Hopper::depth) {
        copier.load<Hopper::depth, element>(to.storage, group, from.map,
                                            {corner.outer + group, corner.inner, corner.batch}, is_wanted);
      }
    }
  }

 private:
  const MainloopParams& mainloop_;
};

}  // namespace tileweft::detail
