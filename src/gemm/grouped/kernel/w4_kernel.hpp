#pragma once

#include <utility>

#include "gemm/grouped/kernel/any_reader.hpp"
#include "gemm/grouped/kernel/epilogue.hpp"
#include "gemm/grouped/kernel/gatherer.hpp"
#include "gemm/grouped/kernel/tile_queue.hpp"
#include "gemm/w4a16/kernel/mainloop_sm80.hpp"
#include "gemm/w4a16/kernel/mainloop_sm90.hpp"
#include "kernels/describe.hpp"
#include "kernels/mainloop/stagger.hpp"
#include "kernels/mainloop/warp_arrival.hpp"

namespace tileweft::detail::grouped {

/// The widths of `wgmma` that a tile of so many `tokens` chooses from. More would cost more in branches than they save.
constexpr std::array<int, 4> widths_of(int tokens) {
  if (tokens == 192) return {96, 128, 160, 192};
  if (tokens == 128) return {64, 80, 96, 128};
  return {16, std::min(tokens, 32), std::min(tokens, 48), tokens};
}

/// The grouped GEMM with 4-bit weights, on both tiers. As in the plain 4-bit GEMM, a block computes a tile of the
/// transposed result: 128 outputs by a row tile of `Form.tokens`.
///
///     warps 0-7    consumers: a warp tile of each step -> registers -> tensor cores -> epilogue
///     warps 8-11   gather the rows, and take turns to load the weight tiles
template <w4a16::W4Form Form, Half Type>
struct GroupedW4Kernel {
  using Params = GroupedW4Params;
  using Shared = w4a16::W4Ring<Form, TileQueue>;

  static constexpr int consumers = Form.warps();
  static constexpr int threads = (consumers + warps_per_warpgroup) * warp_size;
  static constexpr int blocks_per_sm = Form.blocks_per_sm();

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    constexpr int share = 65536 / (blocks_per_sm * threads) / 8 * 8;
    constexpr int narrow_registers = Form.tokens < 64 ? 48 : 32;
    constexpr int loader_registers = share > 128 ? 56 : narrow_registers;
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    if (warp == consumers && ptx::elect_one()) {
      shared.pipeline.init(warps_per_warpgroup * warp_size + (gpu.has_tma ? 1 : 0), consumers);
      shared.scheduler.init(threads / warp_size);
      if constexpr (gpu.has_tma) ptx::fence_barrier_init();
    }
    ptx::sync_block();
    if (warp >= consumers) {
      if constexpr (gpu.moves_registers) ptx::shrink_registers<loader_registers>();
      return load(params, shared, warp - consumers);
    }
    if constexpr (gpu.moves_registers) ptx::grow_registers<share + (share - loader_registers) / 16 * 8>();
    consume(params, shared, warp);
  }

 private:
  static constexpr Capabilities gpu = Form.capabilities();
  static constexpr DType type = Type == Half::f16 ? DType::f16 : DType::bf16;
  using Cursor = Shared::Cursor;
  using Spans = QueuedSpans<false>;
  using Sums = w4a16::WarpAccumulator<Form.tokens>;

  TILEWEFT_DEVICE static const std::byte* first_weight_tile(const Params& params, const Tile& tile) {
    const std::int64_t line = std::int64_t{tile.batch} * params.weight.batch_lines + tile.column / Form.outputs;
    return params.weight.data + line * tile.steps() * params.weight.weight_tile_bytes;
  }

  TILEWEFT_DEVICE static void load(const Params& params, Shared& shared, int warp) {
    const w4a16::WeightTileParams& weight = params.weight;
    const int bytes = weight.weight_tile_bytes;
    Cursor cursor;
    Spans spans(params.schedule, shared.scheduler, warp == warps_per_warpgroup - 1);
    for (Span span = spans.next(); !span.is_empty(); span = spans.next()) {
      const GroupTile tile = first_tile(params.schedule, span);
      RowGatherer<Form.tokens, 2> gatherer(params.source, tile.rows, warp);
      const std::byte* from = first_weight_tile(params, tile);  // Those of a span are consecutive.
      TILEWEFT_NO_UNROLL
      for (int column = span.column; column < end_column(params.schedule, span); column += Form.outputs) {
        TILEWEFT_NO_UNROLL
        for (int step = 0; step < tile.steps(); ++step, from += bytes, cursor.advance(params.stages)) {
          Mbarrier& full = shared.pipeline.full[cursor.stage];
          shared.pipeline.wait_until_empty(cursor);
          if (warp == cursor.stage % warps_per_warpgroup)
            load_weight_tile(shared.weight_tile(params, cursor.stage), from, weight, full);
          ptx::sync_warp();
          gatherer.copy(shared.x(cursor.stage), step);
          ptx::arrive_after_copies(full);
        }
        gatherer.rewind(tile.steps());
      }
    }
    ptx::wait_for_earlier_kernel();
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

  TILEWEFT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    Cursor cursor;
    HandoverSignal signal(params.schedule, shared.scheduler);
    Spans spans(params.schedule, shared.scheduler, false);
    for (Span span = spans.next(); !span.is_empty(); span = spans.next()) {
      signal.before(span.row, [] {});
      TILEWEFT_NO_UNROLL
      for (GroupTile tile = first_tile(params.schedule, span); tile.column < end_column(params.schedule, span);
           tile.column += Form.outputs) {
        Sums sums{};
        if (tile.steps() > 0) {
          with_reader<Type>(params.weight.weight_tile, warp,
                            [&](auto reader) { multiply(sums, reader, params, shared, cursor, tile, warp); });
        }
        write(sums, params, tile, warp);
        ptx::sync_warp();
      }
    }
    signal.send([] {});
  }

  TILEWEFT_DEVICE static void multiply(Sums& sums, auto& reader, const Params& params, Shared& shared, Cursor& cursor,
                                       const GroupTile& tile, int warp) {
    const int steps = tile.steps();
    if constexpr (gpu.has_wgmma) {
      const Stagger<consumers / warps_per_warpgroup, Form.tokens >= 128 ? 2 : 0> stagger(
          params.schedule.staggers && steps > params.stages, warp);
      // One proxy fence orders the gathered rows before `wgmma`, and these reads before the stage's next bulk copy.
      const auto read = [&](int stage) {
        reader.read(shared.weight_tile(params, stage));
        ptx::fence_shared_for_tma();
      };
      w4a16::multiply_steps<Type>(
          sums, reader, shared, params.stages, cursor, steps, stagger, read,
          [&](int stage) { arrive_as_warp(shared.pipeline.empty[stage]); },
          [rows = tile.multiplied_rows](const auto& action) { with_width(rows, action); });
    } else {
      w4a16::multiply_portably<Type>(sums, reader, params, shared, cursor, steps);
    }
  }

  /// Calls `action.operator()<Width>()` for the narrowest width that covers so many rows.
  TILEWEFT_DEVICE static void with_width(int rows, const auto& action) {
    constexpr std::array widths = widths_of(Form.tokens);
    static_assert(widths.back() == Form.tokens);
    const auto either = [&]<int Narrow, int Wide>() {
      Narrow == Wide || rows <= Narrow ? action.template operator()<Narrow>() : action.template operator()<Wide>();
    };
    if (widths[1] == Form.tokens || rows <= widths[1]) return either.template operator()<widths[0], widths[1]>();
    either.template operator()<widths[2], widths[3]>();
  }

  /// A lane has two adjacent outputs, its *sides*, for two of every eight rows. They may be a gate and its up. Where
  /// tiles have few steps, this is half of a warp's instructions, so the usual cases have short ways of their own.
  TILEWEFT_DEVICE static void write(Sums& sums, const Params& params, const GroupTile& tile, int warp) {
    const int column = tile.column + warp * quant::WeightTile::warp_tile_outputs + ptx::lane_index() / 4 * 2;
    const Matrix& matrix = params.output.matrix;
    const std::array bias = bias_of(params, tile, column);
    const auto value = [&](int i, int side) {
      return sums[i / 2 * 4 + i % 2 + 2 * side] * w4a16::weight_unit(Type) + bias[side];
    };
    if (params.gate.is_on()) {
      if (column / 2 >= matrix.columns) return;
      const auto store_gated = [&](const auto& gated) {
        store<std::uint16_t>(tile, matrix.data + column, 2 * matrix.row_stride,
                             [&](int i) { return ptx::pack<Type>(gated(i), 0); });
      };
      if (params.gate.is_swiglu()) return store_gated([&](int i) { return Gate::swiglu(value(i, 0), value(i, 1)); });
      std::array<std::array<float, Form.tokens / 4>, 2> sides;
      TILEWEFT_UNROLL
      for (int i = 0; i < Form.tokens / 2; ++i) sides[i % 2][i / 2] = value(i / 2, i % 2);
      params.gate.apply(sides[0], sides[1]);
      return store_gated([&](int i) { return sides[0][i]; });
    }
    if (matrix.dtype == type && params.output.aligned && column + 2 <= matrix.columns) {
      return store<std::uint32_t>(tile, matrix.data + 2 * column, 2 * matrix.row_stride,
                                  [&](int i) { return ptx::pack<Type>(value(i, 0), value(i, 1)); });
    }
    TILEWEFT_NO_UNROLL
    for (int side = 0; side < 2 && column + side < matrix.columns; ++side) {
      std::byte* const to = matrix.at(0, 0, column + side);
      const auto own = [&](int i) { return side == 0 ? value(i, 0) : value(i, 1); };
      if (matrix.dtype == DType::f32) {
        store<std::uint32_t>(tile, to, 4 * matrix.row_stride,
                             [&](int i) { return std::bit_cast<std::uint32_t>(own(i)); });
      } else {
        store<std::uint16_t>(tile, to, 2 * matrix.row_stride, [&](int i) {
          return matrix.dtype == DType::f16 ? ptx::pack<Half::f16>(own(i), 0) : ptx::pack<Half::bf16>(own(i), 0);
        });
      }
    }
  }

  TILEWEFT_DEVICE static std::array<float, 2> bias_of(const Params& params, const Tile& tile, int column) {
    if (tile.batch == nan_group) return {not_a_number, not_a_number};
    std::array<float, 2> bias{};
    if (params.bias.data == nullptr || tile.batch < 0) return bias;
    TILEWEFT_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (column + i < params.bias.columns)
        bias[i] = Packed<type, 1>::load(params.bias.at(0, tile.batch, column + i))[0];
    }
    return bias;
  }

  /// Stores `bits_of(i)` in this lane's row number i. `to` is the lane's address in the matrix's first row. The values
  /// of 32 rows are worked out together, and not each behind its own branch.
  template <class Word>
  TILEWEFT_DEVICE static void store(const GroupTile& tile, std::byte* to, std::int64_t row_bytes, const auto& bits_of) {
    constexpr int batch = std::min(Form.tokens, 32);
    const int own = ptx::lane_index() % 4 * 2;
    const int rows = tile.rows.end - tile.row;
    to += (tile.row + own) * row_bytes;
    TILEWEFT_UNROLL
    for (int first = 0; first < Form.tokens; first += batch) {
      if (first > 0 && first >= rows) break;
      std::array<int, batch / 4> bits{};
      TILEWEFT_UNROLL
      for (int i = 0; i < batch / 4; ++i) bits[i] = ptx::opaque(static_cast<int>(bits_of(first / 4 + i)));
      TILEWEFT_UNROLL
      for (int i = 0; i < batch / 4; ++i) {
        if (first + i / 2 * 8 + i % 2 < rows - own) *reinterpret_cast<Word*>(to) = static_cast<Word>(bits[i]);
        to += (i % 2 == 0 ? 1 : 7) * row_bytes;
      }
    }
  }
};

template <const auto& Forms, Half Type>
KernelTable grouped_w4_table() {
  return []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
    return KernelTable{describe<GroupedW4Kernel<Forms[I], Type>>(w4_kernel_name(Forms[I], Type), {Forms[I].tier})...};
  }(std::make_index_sequence<Forms.size()>());
}

}  // namespace tileweft::detail::grouped
