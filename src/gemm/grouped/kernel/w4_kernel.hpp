#pragma once

#include <utility>

#include "gemm/grouped/kernel/any_reader.hpp"
#include "gemm/grouped/kernel/epilogue.hpp"
#include "gemm/grouped/kernel/gatherer.hpp"
#include "gemm/w4a16/kernel/mainloop_sm80.hpp"
#include "gemm/w4a16/kernel/mainloop_sm90.hpp"
#include "kernels/describe.hpp"
#include "kernels/mainloop/stagger.hpp"
#include "kernels/mainloop/warp_arrival.hpp"

namespace tileweft::detail::grouped {

/// The grouped GEMM with 4-bit weights, on both tiers. As in the plain 4-bit GEMM, a block computes a tile of the
/// transposed result: 128 outputs by a row tile of `Form.tokens`.
///
///     warps 0-7    consumers: a warp tile of each step -> registers -> tensor cores -> epilogue
///     warps 8-11   gather the rows; the last also loads the weight tiles
template <w4a16::W4Form Form, Half Type>
struct GroupedW4Kernel {
  using Params = GroupedW4Params;
  using Shared = w4a16::W4Ring<Form>;

  static constexpr int consumers = Form.warps();
  static constexpr int threads = (consumers + warps_per_warpgroup) * warp_size;
  static constexpr int blocks_per_sm = Form.blocks_per_sm();

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    constexpr int share = 65536 / (blocks_per_sm * threads) / 8 * 8;
    constexpr int loader_registers = share > 128 ? 56 : 32;
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    if (warp == consumers && ptx::elect_one()) {
      shared.pipeline.init(warps_per_warpgroup * warp_size + (gpu.has_tma ? 1 : 0), consumers);
      if constexpr (gpu.has_tma) ptx::fence_barrier_init();
    }
    ptx::sync_block();
    if (warp >= consumers) {
      if constexpr (gpu.moves_registers) ptx::shrink_registers<loader_registers>();
      return load(params, shared, warp - consumers);
    }
    if constexpr (gpu.moves_registers) ptx::grow_registers<share + (share - loader_registers) / 16 * 8>();
    Cursor cursor;
    for (const GroupTile tile : RowTileRange(params.schedule)) {
      Sums sums{};
      if (tile.steps() > 0) {
        with_reader<Type>(params.weight.weight_tile, warp,
                          [&](auto reader) { multiply(sums, reader, params, shared, cursor, tile.steps(), warp); });
      }
      write(sums, params, tile, warp);
      ptx::sync_warp();
    }
  }

 private:
  static constexpr Capabilities gpu = Form.capabilities();
  static constexpr DType type = Type == Half::f16 ? DType::f16 : DType::bf16;
  using Cursor = Shared::Cursor;
  using Sums = w4a16::WarpAccumulator<Form.tokens>;

  TILEWEFT_DEVICE static const std::byte* first_weight_tile(const Params& params, const Tile& tile) {
    const std::int64_t line = std::int64_t{tile.batch} * params.weight.batch_lines + tile.column / Form.outputs;
    return params.weight.data + line * tile.steps() * params.weight.weight_tile_bytes;
  }

  TILEWEFT_DEVICE static void load(const Params& params, Shared& shared, int warp) {
    const w4a16::WeightTileParams& weight = params.weight;
    const int bytes = weight.weight_tile_bytes;
    Cursor cursor;
    for (const GroupTile tile : RowTileRange(params.schedule)) {
      const RowGatherer<Form.tokens> gatherer(params.source, tile.rows, warp);
      const std::byte* from = first_weight_tile(params, tile);
      TILEWEFT_NO_UNROLL
      for (int step = 0; step < tile.steps(); ++step, from += bytes, cursor.advance(params.stages)) {
        Mbarrier& full = shared.pipeline.full[cursor.stage];
        shared.pipeline.wait_until_empty(cursor);
        if (warp == warps_per_warpgroup - 1)
          load_weight_tile(shared.weight_tile(params, cursor.stage), from, weight, full);
        gatherer.template copy<2>(shared.x(cursor.stage), 2 * step);
        ptx::arrive_after_copies(full);
      }
    }
    ptx::let_next_kernel_start();
    ptx::wait_for_copies();
  }

  TILEWEFT_DEVICE static void load_weight_tile(std::byte* to, const std::byte* from,
                                               const w4a16::WeightTileParams& weight, Mbarrier& full) {
    if constexpr (gpu.has_tma) {
      if (!ptx::elect_one()) return;
      ptx::arrive_expecting(full, weight.weight_tile_bytes);
      ptx::bulk_copy(to, from, weight.weight_tile_bytes, full, weight.read_once);
    } else {
      w4a16::copy_weight_tile(to, from, weight.weight_tile_bytes);
    }
  }

  TILEWEFT_DEVICE static void multiply(Sums& sums, auto& reader, const Params& params, Shared& shared, Cursor& cursor,
                                       int steps, int warp) {
    if constexpr (gpu.has_wgmma) {
      const Stagger<consumers / warps_per_warpgroup, Form.lag()> stagger(steps > params.stages, warp);
      // One proxy fence orders the gathered rows before `wgmma`, and these reads before the stage's next bulk copy.
      const auto read = [&](int stage) {
        reader.read(shared.weight_tile(params, stage));
        ptx::fence_shared_for_tma();
      };
      w4a16::multiply_steps<Type>(sums, reader, shared, params.stages, cursor, steps, stagger, read,
                                  [&](int stage) { arrive_as_warp(shared.pipeline.empty[stage]); });
    } else {
      w4a16::multiply_portably<Type>(sums, reader, params, shared, cursor, steps);
    }
  }

  /// A lane has two adjacent outputs, which may be a gate and its up, for two of every eight rows.
  TILEWEFT_DEVICE static void write(Sums& sums, const Params& params, const GroupTile& tile, int warp) {
    const int column = tile.column + warp * quant::WeightTile::warp_tile_outputs + ptx::lane_index() / 4 * 2;
    std::array<float, 2> bias{};
    if (tile.batch == nan_group) fill_with_nan(bias);
    TILEWEFT_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (params.bias.data != nullptr && tile.batch >= 0 && column + i < params.bias.columns)
        bias[i] = Packed<type, 1>::load(params.bias.at(0, tile.batch, column + i))[0];
    }
    std::array<std::array<float, Form.tokens / 4>, 2> sides;
    TILEWEFT_UNROLL
    for (int i = 0; i < Form.tokens / 2; ++i)
      sides[i / 2 % 2][i / 4 * 2 + i % 2] = sums[i] * w4a16::weight_unit(Type) + bias[i / 2 % 2];
    const bool is_gated = params.gate.is_on();
    if (is_gated) params.gate.apply(sides[0], sides[1]);
    store(sides, params.output, tile, is_gated ? column / 2 : column, is_gated ? 1 : 2);
  }

  /// Stores the first `count` sides from `column` on.
  TILEWEFT_DEVICE static void store(const auto& sides, const Output& output, const GroupTile& tile, int column,
                                    int count) {
    const Matrix& matrix = output.matrix;
    const int first = tile.row + ptx::lane_index() % 4 * 2;
    const int rows = tile.rows.end - first;
    count = std::min(count, static_cast<int>(matrix.columns) - column);
    const auto for_each_row = [&](std::byte* to, const auto& action) {
      const std::int64_t row_bytes = matrix.row_stride * size_of(matrix.dtype);
      TILEWEFT_UNROLL
      for (int row = 0; row < Form.tokens; row += 8, to = ptx::advance(to, 8 * row_bytes)) {
        if (row < rows) action(to, row / 4);
        if (row + 1 < rows) action(ptx::advance(to, row_bytes), row / 4 + 1);
      }
    };
    with_type(matrix.dtype, [&]<DType Stored>() {
      if (count == 2 && output.aligned) {
        return for_each_row(matrix.at(0, first, column), [&](std::byte* to, int i) {
          Packed<Stored, 2>::store(to, std::array{sides[0][i], sides[1][i]}.data());
        });
      }
      TILEWEFT_NO_UNROLL
      for (int side = 0; side < count; ++side) {
        for_each_row(matrix.at(0, first, column + side), [&](std::byte* to, int i) {
          const float value = side == 0 ? sides[0][i] : sides[1][i];
          Packed<Stored, 1>::store(to, &value);
        });
      }
    });
  }
};

template <const auto& Forms, Half Type>
KernelTable grouped_w4_table() {
  return []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
    return KernelTable{describe<GroupedW4Kernel<Forms[I], Type>>(w4_kernel_name(Forms[I], Type), {Forms[I].tier})...};
  }(std::make_index_sequence<Forms.size()>());
}

}  // namespace tileweft::detail::grouped
