#include "kernels/describe.hpp"
#include "moe/gemv_params.hpp"
#include "moe/kernel/elements.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/mma.hpp"

namespace tileweft::detail::moe {
namespace {

/// A warp's dot products of two rows of weights with one vector. Each lane brings 16 bytes of all three, `Depth` times.
///
/// The tensor cores see the lanes' parts as 8 short rows and 8 short columns. The diagonal of their product has the
/// parts of the dot product, which spares the lanes widening every element.
template <DType Type, int Depth>
class TwoDots {
 public:
  /// Starts loading part `i`. One that is not loaded counts as zeros.
  TILEWEFT_DEVICE void load(int i, const std::byte* first, const std::byte* second, const std::byte* vector) {
    parts_[i] = {*reinterpret_cast<const Vector*>(first), *reinterpret_cast<const Vector*>(second),
                 *reinterpret_cast<const Vector*>(vector)};
  }

  /// Warp-wide.
  TILEWEFT_DEVICE void add_parts() {
    TILEWEFT_UNROLL
    for (int i = 0; i < Depth; ++i) {
      const auto& [first, second, vector] = parts_[i];
      TILEWEFT_UNROLL
      for (int word = 0; word < 4; word += 2) {
        ptx::mma<Packed<Type, 2>::half>(
            sums_.data(), {first.words[word], second.words[word], first.words[word + 1], second.words[word + 1]},
            vector.words[word], vector.words[word + 1]);
      }
    }
    parts_ = {};
  }

  /// This lane's term of a row's dot product.
  [[nodiscard]] TILEWEFT_DEVICE float term(int row) const {
    const int lane = ptx::lane_index();
    if (lane % 4 != lane / 8) return 0;
    return lane / 4 % 2 == 0 ? sums_[2 * row] : sums_[2 * row + 1];
  }

 private:
  std::array<std::array<Vector, 3>, Depth> parts_{};
  std::array<float, 4> sums_{};
};

constexpr int sweep = warp_size * sizeof(Vector);

template <int Warps>
TILEWEFT_DEVICE int first_item() {
  return ptx::broadcast(ptx::block_index() * Warps + ptx::thread_index() / warp_size, 0);
}

/// A warp takes one gate and its up, for one slot.
template <DType Type>
struct UpGemv {
  using Params = GemvParams;
  struct Shared {};
  static constexpr int threads = Params::up_warps * warp_size;
  static constexpr int blocks_per_sm = 3;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    constexpr int depth = 4;
    const Slots& slots = params.slots;
    const auto outputs = static_cast<int>(params.gated.columns);
    const auto bytes = static_cast<int>(2 * params.x.columns);
    const int own = ptx::lane_index() * int{sizeof(Vector)};
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (int item = first_item<Params::up_warps>(); item < slots.count() * outputs;
         item += ptx::block_count() * Params::up_warps) {
      const int number = item / outputs;
      const int output = item % outputs;
      const int token = number / slots.top_k();
      const int expert = slots.expert_of(token, number % slots.top_k());
      if (expert < 0) continue;
      const float weight = element_at(slots.weights, token, number % slots.top_k());
      const std::array places{params.gate.place_of(output, 0, outputs), params.gate.place_of(output, 1, outputs)};
      const std::array rows{params.gate_up.at(expert, places[0], 0) + own,
                            params.gate_up.at(expert, places[1], 0) + own, params.x.at(0, token, 0) + own};
      const auto bias = [&](int side) {
        return params.gate_up_bias.data == nullptr
                   ? 0
                   : Packed<Type, 1>::load(params.gate_up_bias.at(0, expert, places[side]))[0];
      };
      std::array gate{bias(0)};
      std::array up{bias(1)};
      TwoDots<Type, depth> dots;
      TILEWEFT_NO_UNROLL
      for (int first = 0; first < bytes; first += depth * sweep) {
        TILEWEFT_UNROLL
        for (int i = 0, at = first; i < depth; ++i, at += sweep) {
          if (at + own < bytes) dots.load(i, rows[0] + at, rows[1] + at, rows[2] + at);
        }
        dots.add_parts();
      }
      gate[0] += sum_of_lanes(dots.term(0));
      up[0] += sum_of_lanes(dots.term(1));
      params.gate.apply(gate, up);
      gate[0] *= weight;
      if (own == 0) Packed<Type, 1>::store(params.gated.at(0, number, output), gate.data());
    }
  }
};

/// A warp takes two adjacent outputs of a token, through all its slots. Lane j looks after slot j.
///
/// The kernel before has waited for the routes and for the weights. So this one finds its rows while that one ends.
template <DType Type>
struct DownGemv {
  using Params = GemvParams;
  struct Shared {};
  static constexpr int threads = Params::down_warps * warp_size;
  static constexpr int blocks_per_sm = 4;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Slots& slots = params.slots;
    const auto pairs = static_cast<int>(params.down.rows / 2);
    const int lane = ptx::lane_index();
    ptx::expect_only_constants();
    TILEWEFT_NO_UNROLL
    for (int item = first_item<Params::down_warps>(); item < slots.tokens() * pairs;
         item += ptx::block_count() * Params::down_warps) {
      const int token = item / pairs;
      const int output = item % pairs * 2;
      const int expert = lane < slots.top_k() ? slots.expert_of(token, lane) : elsewhere;
      std::array<float, 2> sums{};
      if (expert == invalid) sums = {not_a_number, not_a_number};
      if (expert >= 0 && params.down_bias.data != nullptr) {
        const float weight = element_at(slots.weights, token, lane);
        TILEWEFT_UNROLL
        for (int i = 0; i < 2; ++i)
          sums[i] = weight * Packed<Type, 1>::load(params.down_bias.at(0, expert, output + i))[0];
      }
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
      const auto dots = multiply(params, expert, token, output);
      sums = {sum_of_lanes(sums[0] + dots.term(0)), sum_of_lanes(sums[1] + dots.term(1))};
      if (lane == 0) store_neighbours(sums, params.y, 0, token, output);
    }
  }

  /// The slots' rows are swept one after another, as if they were one long row.
  TILEWEFT_DEVICE static auto multiply(const Params& params, int own_expert, int token, int output) {
    constexpr int depth = 8;
    const int top_k = params.slots.top_k();
    const auto bytes = static_cast<int>(2 * params.down.columns);
    const int own = ptx::lane_index() * int{sizeof(Vector)};
    const std::byte* const weights = params.down.data + 2 * output * params.down.row_stride + own;
    const std::byte* const gated = params.gated.data + 2 * token * top_k * params.gated.row_stride + own;
    TwoDots<Type, depth> dots;
    TILEWEFT_NO_UNROLL
    for (int slot = 0, at = 0; slot < top_k;) {
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        const int expert = ptx::broadcast(own_expert, slot);
        const std::byte* const row = weights + 2 * expert * params.down.batch_stride + at;
        if (slot < top_k && expert >= 0 && at + own < bytes)
          dots.load(i, row, row + 2 * params.down.row_stride, gated + 2 * slot * params.gated.row_stride + at);
        at = at + sweep < bytes ? at + sweep : 0;
        slot += at == 0 ? 1 : 0;
      }
      dots.add_parts();
    }
    return dots;
  }
};

const KernelTable table{
    describe<UpGemv<DType::f16>>("experts_up_gemv_f16"), describe<UpGemv<DType::bf16>>("experts_up_gemv_bf16"),
    describe<DownGemv<DType::f16>>("experts_down_gemv_f16"), describe<DownGemv<DType::bf16>>("experts_down_gemv_bf16")};

}  // namespace
}  // namespace tileweft::detail::moe
