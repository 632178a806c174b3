#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "moe/kernel/elements.hpp"
#include "moe/row_params.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/stream.hpp"

namespace tileweft::detail::moe {
namespace {

struct RowKernel : StreamingKernel {
  struct Shared {};

  TILEWEFT_DEVICE static void wait() {
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
  }

  /// The grid's warps take `count` items in turn. If it `is_early`, `action` itself waits for the kernel before.
  TILEWEFT_DEVICE static void for_each_item(std::int64_t count, const auto& action, bool is_early = false) {
    constexpr int warps = threads / warp_size;
    is_early ? ptx::expect_only_constants() : wait();
    TILEWEFT_NO_UNROLL
    for (std::int64_t item = std::int64_t{ptx::block_index()} * warps + ptx::thread_index() / warp_size; item < count;
         item += std::int64_t{ptx::block_count()} * warps)
      action(item);
  }

  /// Calls `action(token, column)` with this lane's eight columns of each piece.
  TILEWEFT_DEVICE static void for_each_piece(const Matrix& tokens, const auto& action) {
    const std::int64_t pieces = ceil_div(tokens.columns, piece_columns);
    for_each_item(tokens.rows * pieces, [&](std::int64_t item) {
      const auto column = static_cast<int>(item % pieces * piece_columns) + 8 * ptx::lane_index();
      if (column < tokens.columns) action(static_cast<int>(item / pieces), column);
    });
  }
};

template <DType Type>
TILEWEFT_DEVICE Octet widened(const Packed<Type, 8>& packed) {
  Octet values;
  TILEWEFT_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = packed[i];
  return values;
}

struct Spread : RowKernel {
  using Params = SpreadParams;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Matrix& tokens = params.tokens.matrix;
    for_each_piece(tokens, [&](int token, int column) {
      Vector vector{};
      if (params.tokens.aligned && column + 8 <= tokens.columns) {
        vector = *reinterpret_cast<const Vector*>(tokens.at(0, token, column));
      } else {
        TILEWEFT_UNROLL
        for (int i = 0; i < 8; ++i) {
          if (column + i < tokens.columns)
            vector.words[i / 2] |=
                std::uint32_t{*reinterpret_cast<const std::uint16_t*>(tokens.at(0, token, column + i))} << (i % 2 * 16);
        }
      }
      for (int slot = 0; slot < params.slots.top_k(); ++slot) {
        const int number = token * params.slots.top_k() + slot;
        const int row = params.row_of_slot[number];
        if (row >= 0) *reinterpret_cast<Vector*>(params.rows.at(0, row, column)) = vector;
        if (params.first_unused != nullptr && number >= *params.first_unused)
          *reinterpret_cast<Vector*>(params.rows.at(0, number, column)) = {};
      }
    });
  }
};

/// An item is some pieces of a token, which share the work of finding its rows.
template <DType Type>
struct Combine : RowKernel {
  using Params = CombineParams;
  static constexpr int blocks_per_sm = 3;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Matrix& tokens = params.tokens.matrix;
    const int item_columns = params.item_pieces * piece_columns;
    const int items = ceil_div(static_cast<int>(tokens.columns), item_columns);
    const auto sum = [&](std::int64_t item) {
      const int token = ptx::broadcast(static_cast<int>(item / items), 0);
      const int begin = ptx::broadcast(static_cast<int>(item % items), 0) * item_columns;
      Term own = term_of(params, token, ptx::lane_index());
      wait();
      TILEWEFT_NO_UNROLL
      for (int done = 0; done < std::min(item_columns, static_cast<int>(tokens.columns) - begin);
           done += piece_columns) {
        const int column = begin + done + 8 * ptx::lane_index();
        Octet sums{};
        TILEWEFT_NO_UNROLL
        for (int first = 0; first < params.slots.top_k(); first += depth) {
          if (params.slots.top_k() > warp_size && first % warp_size == 0)
            own = term_of(params, token, first + ptx::lane_index());
          add_terms(sums, params, own, first, std::min(column, static_cast<int>(tokens.columns - 1) / 8 * 8));
        }
        if (column < tokens.columns) store_neighbours(sums, params.tokens, 0, token, column);
        ptx::sync_warp();
      }
    };
    for_each_item(tokens.rows * items, sum, params.has_early_slots);
  }

 private:
  static constexpr int depth = 8;  ///< Loads in flight.

  /// A slot without a row has a weight of 0, or NaN if it is invalid.
  struct Term {
    int row;
    float weight;
  };

  TILEWEFT_DEVICE static Term term_of(const Params& params, int token, int slot) {
    const Slots& slots = params.slots;
    if (slot >= slots.top_k()) return {elsewhere, 0};
    const int row = params.row_of_slot[token * slots.top_k() + slot];
    const float weight = slots.weights.data == nullptr ? 1 : element_at(slots.weights, token, slot);
    const float otherwise = row == invalid ? float{not_a_number} : 0;
    return {row, row >= 0 ? weight : otherwise};
  }

  /// Warp-wide: adds the terms of `depth` slots from the `first` on. Lane j has that of slot j, modulo 32.
  TILEWEFT_DEVICE static void add_terms(Octet& sums, const Params& params, Term own, int first, int column) {
    const std::byte* const from = params.rows.data + 2 * std::int64_t{column};
    std::array<Vector, depth> terms{};
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      const int row = ptx::broadcast(own.row, first % warp_size + i);
      if (row >= 0)
        terms[i] = ptx::load_once(*reinterpret_cast<const Vector*>(from + 2 * params.rows.row_stride * row));
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (i % 2 == 0 && first + i >= params.slots.top_k()) break;
      const auto weight = std::bit_cast<float>(ptx::broadcast(std::bit_cast<int>(own.weight), first % warp_size + i));
      TILEWEFT_UNROLL
      for (int j = 0; j < 8; ++j) sums[j] += weight * std::bit_cast<Packed<Type, 8>>(terms[i])[j];
    }
  }
};

/// The gates and the ups of eight outputs of a row. Past the last output they are 0.
template <DType Type>
struct Factors {
  Octet gates{};
  Octet ups{};

  TILEWEFT_DEVICE Factors(const GateRowsParams& params, int row, int column) {
    const Matrix& from = params.factors;
    if (params.is_whole_vectors) {
      const Octet first = widened(Packed<Type, 8>::load(from.at(0, row, vector_at(params, column, 0))));
      const Octet second = widened(Packed<Type, 8>::load(from.at(0, row, vector_at(params, column, 1))));
      const bool is_interleaved = params.gate.gating == Gating::interleaved;
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Octet& pairs = i < 4 ? first : second;
        gates[i] = is_interleaved ? pairs[i % 4 * 2] : first[i];
        ups[i] = is_interleaved ? pairs[i % 4 * 2 + 1] : second[i];
      }
      return;
    }
    for_each_factor(params, column, [&](float& factor, std::int64_t place) {
      factor = Packed<Type, 1>::load(from.at(0, row, place))[0];
    });
  }

  /// To a padded matrix of the factors' shape.
  TILEWEFT_DEVICE void store(const GateRowsParams& params, const Matrix& to, int row, int column) {
    if (!params.is_whole_vectors)
      return for_each_factor(params, column, [&](const float& factor, std::int64_t place) {
        Packed<Type, 1>::store(to.at(0, row, place), &factor);
      });
    const bool is_interleaved = params.gate.gating == Gating::interleaved;
    TILEWEFT_UNROLL
    for (int side = 0; side < 2; ++side) {
      Octet values;
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i)
        values[i] = is_interleaved ? (i % 2 == 0 ? gates : ups)[4 * side + i / 2] : (side == 0 ? gates : ups)[i];
      Packed<Type, 8>::store(to.at(0, row, vector_at(params, column, side)), values.data());
    }
  }

 private:
  TILEWEFT_DEVICE static std::int64_t vector_at(const GateRowsParams& params, int column, int side) {
    return params.gate.gating == Gating::interleaved ? 2 * column + 8 * side : column + side * params.gated.columns;
  }

  TILEWEFT_DEVICE void for_each_factor(const GateRowsParams& params, int column, const auto& action) {
    TILEWEFT_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (column + i >= params.gated.columns) break;
      action(gates[i], params.gate.place_of(column + i, 0, params.gated.columns));
      action(ups[i], params.gate.place_of(column + i, 1, params.gated.columns));
    }
  }
};

template <DType Type>
struct GateRows : RowKernel {
  using Params = GateRowsParams;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    for_each_piece(params.gated, [&](int slot, int column) {
      const int row = params.row_of_slot[slot];
      if (row < 0) return;
      Factors<Type> factors(params, row, column);
      params.gate.apply(factors.gates, factors.ups);
      Packed<Type, 8>::store(params.gated.at(0, row, column), factors.gates.data());
    });
  }
};

/// A warp takes a slot's whole row, whose products it must add up.
template <DType Type>
struct GateGradient : RowKernel {
  using Params = GateGradientParams;
  static constexpr int blocks_per_sm = 3;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Slots& slots = params.slots;
    for_each_item(slots.count(), [&](std::int64_t item) {
      const auto number = static_cast<int>(item);
      const int row = params.row_of_slot[number];
      float d_weight = row == invalid ? not_a_number : 0;
      if (row >= 0)
        d_weight =
            differentiate(params, row, element_at(slots.weights, number / slots.top_k(), number % slots.top_k()));
      if (params.d_weights.data != nullptr) store_weight_gradient(params, ptx::opaque(number), row, d_weight);
    });
  }

  /// Warp-wide. It adds dy . down_bias to the lanes' `part`.
  TILEWEFT_DEVICE static void store_weight_gradient(const Params& params, int number, int row, float part) {
    const int token = number / params.slots.top_k();
    const int slot = number % params.slots.top_k();
    if (row >= 0 && params.down_bias.data != nullptr) {
      const int expert = params.slots.expert_of(token, slot);
      for (int column = ptx::lane_index(); column < params.dy.columns; column += warp_size)
        part += Packed<Type, 1>::load(params.dy.at(0, row, column))[0] *
                Packed<Type, 1>::load(params.down_bias.at(0, expert, column))[0];
    }
    const float sum = sum_of_lanes(part);
    if (ptx::lane_index() == 0) set_element(params.d_weights, token, slot, sum);
  }

  /// Returns this lane's part of g . gated.
  TILEWEFT_DEVICE static float differentiate(const Params& params, int row, float weight) {
    float sum = 0;
    TILEWEFT_NO_UNROLL
    for (int column = 8 * ptx::lane_index(); column < params.gated.columns; column += piece_columns) {
      std::byte* const at = params.gated.at(0, row, column);
      Octet gradients = widened(Packed<Type, 8>::load(at));
      Factors<Type> factors(params, row, column);
      Octet gated = factors.gates;
      params.gate.apply(gated, factors.ups);
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (column + i < params.gated.columns) sum += gradients[i] * gated[i];
        gradients[i] *= weight;
        gated[i] *= weight;
      }
      Packed<Type, 8>::store(at, gated.data());
      params.gate.differentiate(factors.gates, factors.ups, gradients);
      factors.store(params, params.d_factors, row, column);
    }
    if (ptx::lane_index() < 2)
      set_element(ptx::lane_index() == 0 ? params.row_weights : params.ones, row, 0,
                  ptx::lane_index() == 0 ? weight : 1);
    return sum;
  }
};

const KernelTable table{describe<Spread>("spread_tokens"),
                        describe<Combine<DType::f16>>("combine_rows_f16"),
                        describe<Combine<DType::bf16>>("combine_rows_bf16"),
                        describe<GateRows<DType::f16>>("gate_rows_f16"),
                        describe<GateRows<DType::bf16>>("gate_rows_bf16"),
                        describe<GateGradient<DType::f16>>("gate_gradient_f16"),
                        describe<GateGradient<DType::bf16>>("gate_gradient_bf16")};

}  // namespace
}  // namespace tileweft::detail::moe
