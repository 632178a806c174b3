#include "kernels/describe.hpp"
#include "moe/kernel/elements.hpp"
#include "moe/kernel/team.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/mma.hpp"
#include "tileweft/detail/ptx/stream.hpp"

namespace tileweft::detail::moe {
namespace {

/// A warp's dot products of two rows of weights with one vector. Each lane brings 16 bytes of all three, `Depth` times.
///
/// The tensor cores see the lanes' parts as 8 short rows and 8 short columns. The diagonal of their product has the
/// parts of the dot product, which spares the lanes widening every element.
template <DType Type, int Depth>
class TwoDots {
 public:
  /// These start loading part `i`. A vector that is not loaded counts as zeros.
  TILEWEFT_DEVICE void load_weights(int i, const std::byte* first, const std::byte* second) {
    parts_[i][0] = ptx::load_once(*reinterpret_cast<const Vector*>(first));
    parts_[i][1] = ptx::load_once(*reinterpret_cast<const Vector*>(second));
  }
  TILEWEFT_DEVICE void load_vector(int i, const std::byte* vector) {
    parts_[i][2] = *reinterpret_cast<const Vector*>(vector);
  }

  TILEWEFT_DEVICE void clear_vector(int i) { parts_[i][2] = {}; }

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
    TILEWEFT_UNROLL
    for (auto& part : parts_) part[2] = {};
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

constexpr int sweep = GemvParams::sweep_bytes;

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
    TILEWEFT_NO_UNROLL
    for (int item = ptx::broadcast(ptx::block_index() * Params::up_warps + ptx::thread_index() / warp_size, 0);
         item < slots.count() * outputs; item += ptx::block_count() * Params::up_warps) {
      const int number = params.slot_items.divide(item);
      const int output = item - number * outputs;
      const int token = params.top_k.divide(number);
      const int slot = number - token * slots.top_k();
      const std::array places{params.gate.place_of(output, 0, outputs), params.gate.place_of(output, 1, outputs)};
      const auto row_of = [&](int side) {
        return params.gate_up.data + 2 * places[side] * params.gate_up.row_stride + own;
      };
      const std::array rows{row_of(0), row_of(1), params.x.data + 2 * token * params.x.row_stride + own};
      int expert = elsewhere;
      float weight = 0;
      std::array<float, 1> gate{};
      std::array<float, 1> up{};
      TwoDots<Type, depth> dots;
      // With the wait in the loop, all that does not depend on the expert is worked out before it.
      TILEWEFT_NO_UNROLL
      for (int first = 0; first < bytes; first += depth * sweep) {
        ptx::wait_for_earlier_kernel();
        ptx::let_next_kernel_start();
        expert = slots.expert_of(token, slot);
        if (expert < 0) break;
        const std::int64_t start = 2 * expert * params.gate_up.batch_stride + first;
        TILEWEFT_UNROLL
        for (int i = 0; i < depth; ++i) {
          if (i * sweep >= bytes - own - first) continue;
          dots.load_weights(i, rows[0] + start + i * sweep, rows[1] + start + i * sweep);
          dots.load_vector(i, rows[2] + first + i * sweep);
        }
        if (first == 0) {
          weight = element_at(slots.weights, token, slot);
          if (params.gate_up_bias.data != nullptr) {
            gate[0] = Packed<Type, 1>::load(params.gate_up_bias.at(0, expert, places[0]))[0];
            up[0] = Packed<Type, 1>::load(params.gate_up_bias.at(0, expert, places[1]))[0];
          }
        }
        dots.add_parts();
      }
      if (expert < 0) continue;
      gate[0] += sum_of_lanes(dots.term(0));
      up[0] += sum_of_lanes(dots.term(1));
      params.gate.apply(gate, up);
      gate[0] *= weight;
      if (own == 0) Packed<Type, 1>::store(params.gated.at(0, number, output), gate.data());
    }
  }
};

/// A team takes two adjacent outputs of a token. It sweeps the rows of all the slots, as if they were one long row.
///
/// The kernel before has waited for the routes and for the weights. So this one loads its first weights while that one
/// ends.
template <DType Type>
struct DownGemv {
  using Params = GemvParams;
  using Teams = Team<Params::down_warps>;
  using Shared = Teams::Shared;
  static constexpr int threads = Params::down_warps * warp_size;
  static constexpr int blocks_per_sm = 4;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const Slots& slots = params.slots;
    const Teams team(params.down_team, shared);
    const auto pairs = static_cast<int>(params.down.rows / 2);
    const int lane = ptx::lane_index();
    ptx::expect_only_constants();
    const auto sum = [&](int item) {
      const int token = params.token_items.divide(item);
      const int output = (item - token * pairs) * 2;
      const int expert = lane < slots.top_k() ? slots.expert_of(token, lane) : elsewhere;  // Lane j has slot j.
      Teams::Sums sums{};
      if (expert == invalid) sums = {not_a_number, not_a_number};
      if (expert >= 0 && team.leads() && params.down_bias.data != nullptr) {
        const float weight = element_at(slots.weights, token, lane);
        TILEWEFT_UNROLL
        for (int i = 0; i < 2; ++i)
          sums[i] = weight * Packed<Type, 1>::load(params.down_bias.at(0, expert, output + i))[0];
      }
      if (lane == 0 && team.leads()) {
        Teams::Sums addends{};
        add_addends(addends, params.y, 0, token, output);
        sums = {sums[0] + addends[0], sums[1] + addends[1]};
      }
      const auto dots = multiply(params, team, expert, token, output);
      return Teams::Sums{sums[0] + dots.term(0), sums[1] + dots.term(1)};
    };
    team.for_each_item(slots.tokens() * pairs, sum, [&](int item, const Teams::Sums& terms) {
      const std::array sums{sum_of_lanes(terms[0]), sum_of_lanes(terms[1])};
      const Matrix& y = params.y.matrix;
      const int token = params.token_items.divide(item);
      if (lane == 0) store_in_row(sums, 2, y, y.at(0, token, (item - token * pairs) * 2), params.y.aligned);
    });
  }

  TILEWEFT_DEVICE static auto multiply(const Params& params, const Teams& team, int own_expert, int token, int output) {
    constexpr int depth = Params::down_depth;
    constexpr int vector = sizeof(Vector);
    const auto bytes = static_cast<int>(2 * params.down.columns);
    const int own = ptx::lane_index() * int{sizeof(Vector)};
    const std::byte* const weights = params.down.data + 2 * output * params.down.row_stride + own;
    const std::byte* const gated = params.gated.data + 2 * token * params.slots.top_k() * params.gated.row_stride;
    TwoDots<Type, depth> dots;
    TILEWEFT_NO_UNROLL
    for (int first = team.first_step(); first < team.end_step(); first += depth) {
      // Lane i works out where part i lies. `extent` has its place in `gated`, and above that its length, in vectors.
      constexpr unsigned place_bits = 24;
      const int step = first + ptx::lane_index() % depth;
      const int slot = params.row_sweeps.divide(step);
      const int at = (step - slot * params.row_sweeps.value()) * sweep;
      const int expert = ptx::broadcast(own_expert, slot % warp_size);
      const int length = step < team.end_step() && expert >= 0 ? std::min(bytes - at, int{sweep}) / vector : 0;
      const int extent = length << place_bits | (2 * slot * static_cast<int>(params.gated.row_stride) + at) / vector;
      const auto start = std::bit_cast<std::array<int, 2>>(2 * expert * params.down.batch_stride + at);
      const int lane_bound = (ptx::lane_index() + 1) << place_bits;
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        const std::byte* const row =
            weights + std::bit_cast<std::int64_t>(std::array{ptx::broadcast(start[0], i), ptx::broadcast(start[1], i)});
        if (ptx::broadcast(extent, i) >= lane_bound) dots.load_weights(i, row, row + 2 * params.down.row_stride);
      }
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        const int part = ptx::broadcast(extent, i);
        // Without a branch, the loads are in flight together.
        const int place = part >= lane_bound ? (part & ((1 << place_bits) - 1)) + ptx::lane_index() : -1;
        dots.load_vector(i, gated + std::max(place, 0) * vector);
        if (place < 0) dots.clear_vector(i);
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
