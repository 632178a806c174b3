#include "gemm/grouped/kernel/any_reader.hpp"
#include "kernels/describe.hpp"
#include "moe/kernel/elements.hpp"
#include "moe/kernel/team.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/mma.hpp"

namespace tileweft::detail::moe {
namespace {

using quant::WeightTile;

/// One step of a warp tile, and the vector that it multiplies.
struct Step {
  const std::byte* weight_tile = nullptr;  ///< Null if there is nothing to multiply.
  const std::byte* vector = nullptr;       ///< At the step's first position.
  int positions = 0;                       ///< The vector's, from there on.
};

/// The GEMVs for weights of 4 bits. A team takes a warp tile, and reads it straight into registers.
template <DType Type>
struct PackedGemv {
  using Params = GemvParams;
  using Teams = Team<Params::packed_warps>;
  using Shared = Teams::Shared;
  static constexpr int threads = Params::packed_warps * warp_size;
  static constexpr int blocks_per_sm = 2;
  static constexpr Half half = Packed<Type, 2>::half;

  /// The first of this lane's two outputs.
  TILEWEFT_DEVICE static int output_of(int warp_tile) {
    return warp_tile * WeightTile::warp_tile_outputs + ptx::lane_index() / 4 * 2;
  }

  TILEWEFT_DEVICE static Step step_of(const PackedStack& stack, const Matrix& weights, int expert, int warp_tile,
                                      int step, const std::byte* vector) {
    if (expert < 0) return {};
    const std::int64_t line = std::int64_t{expert} * stack.lines + warp_tile / WeightTile::warp_tiles;
    return {weights.data + (line * stack.steps.value() + step) * stack.weight_tile_bytes,
            vector + 2 * WeightTile::depth * step, static_cast<int>(weights.columns) - WeightTile::depth * step};
  }

  /// Warp-wide: the sums of this lane's outputs over the warp's steps. The first weights are on their way before the
  /// kernel waits for the one before it.
  TILEWEFT_DEVICE static Teams::Sums multiply(const WeightTile& weight_tile, int warp_tile, const Teams& team,
                                              const auto& step_at) {
    std::array<float, 4> sums{};
    grouped::with_reader<half>(weight_tile, warp_tile % WeightTile::warp_tiles, [&](auto reader) {
      multiply_steps(sums, reader, team.first_step(), team.end_step(), step_at);
    });
    Teams::Sums own{sums[0] + sums[1], sums[2] + sums[3]};
    for (float& sum : own) {
      sum += ptx::exchange(sum, 1);
      sum = (sum + ptx::exchange(sum, 2)) * w4a16::weight_unit(half);
    }
    return own;
  }

  /// A step's registers are loaded again as soon as it has been multiplied. The tensor cores see slice i of the vector
  /// as column i, and zeros in the others. So a lane loads only two words of it.
  TILEWEFT_DEVICE static void multiply_steps(std::array<float, 4>& sums, const auto& blank, int begin, int end,
                                             const auto& step_at) {
    constexpr int depth = Params::packed_depth;
    const int lane = ptx::lane_index();
    const int position = lane / 4 * WeightTile::slice_depth + lane % 4 * 2;
    std::array<std::remove_cvref_t<decltype(blank)>, depth> readers{blank, blank, blank, blank};
    std::array<std::array<std::uint32_t, 2>, depth> words{};
    const auto wanted = [&](int step) { return step < end ? step_at(step) : Step{}; };
    // A step without weights keeps those of an earlier one, which meet zeros.
    const auto load_weights = [&](int i, const Step& step) {
      if (step.weight_tile != nullptr) readers[i].read(step.weight_tile);
    };
    const auto load_vector = [&](int i, const Step& step) {
      const auto* const from = reinterpret_cast<const std::uint32_t*>(step.vector) + position / 2;
      words[i] = {position < step.positions ? from[0] : 0, position + 8 < step.positions ? from[4] : 0};
    };
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) load_weights(i, wanted(begin + i));
    ptx::wait_for_earlier_kernel();
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) load_vector(i, wanted(begin + i));
    TILEWEFT_NO_UNROLL
    for (int first = begin; first < end; first += depth) {
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (first + i >= end) break;
        TILEWEFT_UNROLL
        for (int slice = 0; slice < WeightTile::slices; ++slice) {
          const bool is_own = slice == lane / 4;
          ptx::mma<half>(sums.data(), readers[i].fragment(slice), is_own ? words[i][0] : 0, is_own ? words[i][1] : 0);
        }
        const Step next = wanted(first + i + depth);
        load_weights(i, next);
        load_vector(i, next);
      }
    }
  }
};

/// An item is a slot's warp tile, in which each lane has a gate and its up.
template <DType Type>
struct PackedUpGemv : PackedGemv<Type> {
  using Base = PackedGemv<Type>;

  TILEWEFT_DEVICE static void run(const GemvParams& params, Base::Shared& shared) {
    const Slots& slots = params.slots;
    const PackedStack& stack = params.packed_gate_up;
    const typename Base::Teams team(params.up_team, shared);
    const auto tiles = static_cast<int>(ceil_div(params.gate_up.rows, WeightTile::warp_tile_outputs));
    const auto expert_of = [&](int number) { return slots.expert_of(number / slots.top_k(), number % slots.top_k()); };
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    const auto sum = [&](int item) {
      const int expert = expert_of(item / tiles);
      const std::byte* const x = params.x.at(0, item / tiles / slots.top_k(), 0);
      return Base::multiply(stack.weight_tile, item % tiles, team, [&](int step) {
        return Base::step_of(stack, params.gate_up, expert, item % tiles, step, x);
      });
    };
    team.for_each_item(slots.count() * tiles, sum, [&](int item, std::array<float, 2> sums) {
      const int number = item / tiles;
      const int expert = expert_of(number);
      const int output = Base::output_of(item % tiles);
      if (expert < 0 || output >= params.gate_up.rows || ptx::lane_index() % 4 != 0) return;
      for (int side = 0; side < 2 && params.gate_up_bias.data != nullptr; ++side)
        sums[side] += Packed<Type, 1>::load(params.gate_up_bias.at(0, expert, output + side))[0];
      std::array gate{sums[0]};
      std::array up{sums[1]};
      params.gate.apply(gate, up);
      gate[0] *= element_at(slots.weights, number / slots.top_k(), number % slots.top_k());
      Packed<Type, 1>::store(params.gated.at(0, number, output / 2), gate.data());
    });
  }
};

/// An item is a token's warp tile, through all its slots. The kernel before has waited for the routes and the weights.
template <DType Type>
struct PackedDownGemv : PackedGemv<Type> {
  using Base = PackedGemv<Type>;

  TILEWEFT_DEVICE static void run(const GemvParams& params, Base::Shared& shared) {
    const Slots& slots = params.slots;
    const PackedStack& stack = params.packed_down;
    const typename Base::Teams team(params.down_team, shared);
    const auto tiles = static_cast<int>(ceil_div(params.down.rows, WeightTile::warp_tile_outputs));
    const int lane = ptx::lane_index();
    int own_expert = elsewhere;  // Lane j looks after slot j.
    ptx::expect_only_constants();
    const auto sum = [&](int item) {
      const int token = item / tiles;
      own_expert = lane < slots.top_k() ? slots.expert_of(token, lane) : elsewhere;
      return Base::multiply(stack.weight_tile, item % tiles, team, [&](int step) {
        const int slot = stack.steps.divide(step);
        return Base::step_of(stack, params.down, ptx::broadcast(own_expert, slot), item % tiles,
                             step - slot * stack.steps.value(),
                             params.gated.data + 2 * (token * slots.top_k() + slot) * params.gated.row_stride);
      });
    };
    team.for_each_item(slots.tokens() * tiles, sum, [&](int item, std::array<float, 2> sums) {
      ptx::let_next_kernel_start();
      const int token = item / tiles;
      const int output = std::min(Base::output_of(item % tiles), static_cast<int>(params.down.rows) - 2);
      if (!ptx::all_lanes(own_expert != invalid)) sums = {not_a_number, not_a_number};
      // The four lanes that share two outputs take the slots' biases in turn.
      for (int first = 0; first < slots.top_k() && params.down_bias.data != nullptr; first += 4) {
        const int slot = first + lane % 4;
        const int expert = ptx::broadcast(own_expert, slot);
        TILEWEFT_UNROLL
        for (int i = 0; i < 2; ++i) {
          float term = expert < 0 ? 0
                                  : element_at(slots.weights, token, slot) *
                                        Packed<Type, 1>::load(params.down_bias.at(0, expert, output + i))[0];
          term += ptx::exchange(term, 1);
          sums[i] += term + ptx::exchange(term, 2);
        }
      }
      if (lane % 4 == 0 && output == Base::output_of(item % tiles)) store_neighbours(sums, params.y, 0, token, output);
    });
  }
};

const KernelTable table{describe<PackedUpGemv<DType::f16>>("experts_up_w4a16_gemv_f16"),
                        describe<PackedUpGemv<DType::bf16>>("experts_up_w4a16_gemv_bf16"),
                        describe<PackedDownGemv<DType::f16>>("experts_down_w4a16_gemv_f16"),
                        describe<PackedDownGemv<DType::bf16>>("experts_down_w4a16_gemv_bf16")};

}  // namespace
}  // namespace tileweft::detail::moe
