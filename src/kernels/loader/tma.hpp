#pragma once

#include "kernels/loader/prefetch.hpp"
#include "kernels/scheduler/schedulers.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail {

/// The kind of TMA load. `once` adds an evict-first hint for L2.
enum class Request : std::uint8_t { plain, once, multicast };

/// The blocks of a cluster that need the same tile of an operand. Each loads a part of it, and multicasts that part.
struct Sharing {
  int halvings;  ///< log2 of the number of blocks, which is 1, 2 or 4.
  int own;       ///< This block's index among them.
  std::uint16_t mask;

  /// The `blocks` blocks lie `stride` apart in the cluster.
  TILEWEFT_DEVICE static Sharing of(int blocks, int own, int stride) {
    const unsigned two = 1U | 1U << stride;
    const unsigned bits = blocks == 4 ? two | two << (2 * stride) : two;
    return {blocks >> 1, own, static_cast<std::uint16_t>(bits << (ptx::block_in_cluster() - own * stride))};
  }

  /// Calls `action.operator()<Request>()`, so that the branch stays outside its loop.
  template <class Action>
  TILEWEFT_DEVICE void with_request(const OperandParams& operand, const Action& action) const {
    if (halvings > 0) {
      action.template operator()<Request::multicast>();
    } else if (operand.read_once) {
      action.template operator()<Request::once>();
    } else {
      action.template operator()<Request::plain>();
    }
  }
};

/// The loader of two plain matrices. One thread asks TMA for each step's boxes.
template <class Shape>
class TmaLoader {
 public:
  static constexpr int registers = 40;
  static constexpr int most_warps = 1;
  TILEWEFT_DEVICE static int warps(const auto& /*params*/) { return 1; }

  TILEWEFT_DEVICE static void prefetch(const auto& params, int thread) {
    prefetch_streams<Shape::consumer_warps * warp_size, prefetched_lines>(params.mainloop.prefetch, thread);
  }

  TILEWEFT_DEVICE TmaLoader(const auto& params, auto& /*shared*/)
      : TmaLoader(params.mainloop, params.mainloop.schedule.tiling, position_of<Shape>(params.mainloop.schedule)) {}

  TILEWEFT_DEVICE static void wait_until_ready(const Tile& /*tile*/) {}

  TILEWEFT_DEVICE void load(const Tile& tile, const auto& for_each_step) const {
    const int lines = mainloop_.a.loaded_rows + std::min(mainloop_.b.loaded_rows, tile.columns);
    load_rows(tile, Shape::rows, lines, for_each_step, [](int step) { return step * Shape::depth; });
  }

  /// Starts loading this block's part of `rows` rows, from the `corner` (k, row, batch). For a K-major operand, that
  /// part is one box of whole rows. For an MN-major operand, it is some of the lines of each group of 64 rows.
  template <Request Kind, int Rows, Major Order>
  TILEWEFT_DEVICE static void load_operand(OperandTile<Rows, Order>& to, const OperandParams& from,
                                           const Sharing& sharing, Coordinates corner, int rows, Mbarrier& full) {
    const auto load_box = [&](int line, int inner, int outer) {
      const Coordinates at{inner, outer, corner.batch * from.batch_step};
      if (Kind == Request::once) return ptx::tma_load_once(&to.storage.lines[line], from.map, at, full);
      if (Kind == Request::plain) return ptx::tma_load(&to.storage.lines[line], from.map, at, full);
      ptx::tma_load_multicast(&to.storage.lines[line], from.map, at, full, sharing.mask, from.read_once);
    };
    const int first = sharing.own * ((Order == Major::k ? from.loaded_rows : Hopper::depth) >> sharing.halvings);
    if constexpr (Order == Major::k) {
      if (Rows < wide_cluster_side || first < rows) load_box(first, corner.inner, corner.outer + first);
    } else {
      TILEWEFT_UNROLL
      for (int group = 0; group < Rows; group += Hopper::depth) {
        if (group < rows) load_box(group + first, corner.outer + group, corner.inner + first);
      }
    }
  }

 protected:
  /// Loads `a_rows` rows of a and `tile.columns` rows of b, which fill `lines` lines of each stage. `k_of(step)` is
  /// where a step starts. The kinds of request are constants: with branches on them a step would take 385 cycles,
  /// longer than a narrow tile takes to multiply.
  TILEWEFT_DEVICE void load_rows(const Tile& tile, int a_rows, int lines, const auto& for_each_step,
                                 const auto& k_of) const {
    a_.with_request(mainloop_.a, [&]<Request A>() {
      b_.with_request(mainloop_.b, [&]<Request B>() {
        for_each_step(lines * line_bytes, [&](Shape::Stage& stage, int step, Mbarrier& full) {
          const int k = k_of(step);
          load_operand<A>(stage.a, mainloop_.a, a_, {k, tile.row, tile.batch}, a_rows, full);
          load_operand<B>(stage.b, mainloop_.b, b_, {k, tile.column, tile.batch}, tile.columns, full);
        });
      });
    });
  }

  const MainloopParams& mainloop_;
  Sharing a_;
  Sharing b_;

 private:
  TILEWEFT_DEVICE TmaLoader(const MainloopParams& mainloop, const Tiling& tiling, ClusterPosition position)
      : mainloop_(mainloop),
        a_(Sharing::of(tiling.across, position.across, tiling.down)),
        b_(Sharing::of(tiling.down, position.down, 1)) {}
};

}  // namespace tileweft::detail
