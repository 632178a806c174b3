#pragma once

#include "attention/decode/kernel/item.hpp"
#include "attention/decode/kernel/scheduler.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::attention {

/// The reduction of split-KV: merges the partial results of the items that `DecodeKernel` split between blocks. It has
/// the same grid, and the blocks that shared an item also share its merge, since one SM would take microseconds to read
/// all the parts. For a form that `mixes`, the grid may be several times as large: those blocks then have *helpers*.
///
/// On Hopper, PDL starts this kernel while `DecodeKernel` runs, and it computes its addresses while it waits. The merge
/// is then one round trip to L2.
template <DecodeForm Form, class Epilogue>
struct DecodeMergeKernel {
  using Params = Epilogue::Params;
  using Shared = SharedSplits;

  static constexpr int threads = DecodeForm::merge_threads;
  static constexpr int blocks_per_sm = 1;
  static constexpr int register_limit = Form.merge_registers();

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    ptx::let_next_kernel_start();
    // The lengths may be read at once: `DecodeKernel` has already waited for whatever wrote them.
    ptx::expect_only_constants();
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    const Divisor& blocks = params.layout.blocks;
    const int helper = Form.mixes ? blocks.divide(ptx::block_index()) : 0;
    const int block = ptx::block_index() - helper * blocks.value();
    if constexpr (Form.merges_beside()) {
      if (warp == 0) find_shared_splits<Form>(params, block, shared);
    } else if (ptx::thread_index() == 0) {
      shared = params.shared_splits[block];
    }
    ptx::sync_block();
    // An idle block exits to make room for the next kernel. Block 0 stays, so that this kernel ends after
    // `DecodeKernel`.
    if (shared.count == 0 && ptx::block_index() > 0 && !Epilogue::needs_every_block) return;
    Epilogue epilogue(params);
    TILEWEFT_NO_UNROLL
    for (int i = 0; i < shared.count; ++i) {
      // The second split takes the warps in reverse order, starting with those that the first left idle.
      const int own = helper * block_warps + warp;
      merge(params, Item<Form>(params, shared.splits[i]), block, i == 0 ? own : warps(params) - 1 - own, epilogue);
    }
    ptx::wait_for_earlier_kernel();
    epilogue.close();
  }

 private:
  static constexpr int block_warps = threads / warp_size;
  static constexpr int depth = register_limit > 64 ? 9 : 4;  ///< The parts that a lane loads at once.

  /// The warps of a block and its helpers.
  TILEWEFT_DEVICE static int warps(const Params& params) {
    return block_warps * (Form.mixes ? params.layout.blocks.divide(ptx::block_count()) : 1);
  }

  /// A warp is divided into groups of lanes, which all work on the same adjacent quads. Each group merges a range of
  /// the parts in order, and a tree of shuffles then merges the groups.
  TILEWEFT_DEVICE static void merge(const Params& params, const Item<Form>& item, int block, int warp,
                                    Epilogue& epilogue) {
    constexpr int quads = Item<Form>::line_quads;
    const int parts = item.parts();
    int group_bits = 0;
    while (1 << group_bits < warp_size && depth << group_bits < parts) ++group_bits;
    const int group_lanes = warp_size >> group_bits;
    const int group = ptx::lane_index() / group_lanes;
    const int group_parts = ((parts - 1) >> group_bits) + 1;
    const float factor = params.setting.scores.factor;
    TILEWEFT_NO_UNROLL
    for (int first = (warp * parts + item.part_of(block)) * group_lanes; first < item.shape().lines() * quads;
         first += warps(params) * parts * group_lanes) {
      const unsigned quad = first + ptx::lane_index() - group * group_lanes;
      const auto line = item.line(quad / quads);
      const int column = quad % quads * 4;
      const int count = line.head >> item.shape().head_bits == 0 && item.has(line)
                            ? std::min(group_parts, parts - group * group_parts)
                            : 0;
      const float* const row = item.in_slot(quad / quads, group * group_parts);
      const auto target =
          group == 0 && count > 0 ? epilogue.target_of(item.quad_of(line, column)) : typename Epilogue::Target{};
      ptx::wait_for_earlier_kernel();
      const Partial own = Partial::merge_rows<depth, Form.row_floats()>(count, factor, row, Form.size, column);
      ptx::sync_warp();
      const Partial total = own.across_lanes(group_lanes, factor);
      epilogue.prepare();
      if (target.exists()) epilogue.write(total, target);
      ptx::sync_warp();
    }
  }
};

}  // namespace tileweft::detail::attention
