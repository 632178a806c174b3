#include "kernels/describe.hpp"
#include "moe/kernel/elements.hpp"
#include "moe/routing.hpp"
#include "tileweft/detail/ptx/compare.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::moe {
namespace {

/// A warp routes a token. Lane l keeps the keys of experts l, l + 32 and so on in shared memory, and ends with slot l.
struct Route {
  using Params = RouteParams;
  using Shared = std::array<std::uint32_t, std::size_t{Params::warps} * max_experts>;
  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = 4;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    for (std::int64_t token = ptx::block_index() * Params::warps + warp; token < params.logits.rows;
         token += ptx::block_count() * Params::warps)
      route(params, &shared[warp * params.experts()], token);
  }

 private:
  TILEWEFT_DEVICE static void for_own_experts(const Params& params, const auto& action) {
    for (int expert = ptx::lane_index(); expert < params.experts(); expert += warp_size) action(expert);
  }

  /// Calls `action(expert, element)` for this lane's elements of a row. Their loads are in flight together.
  TILEWEFT_DEVICE static void for_own_elements(const Matrix& matrix, std::int64_t row, const auto& action) {
    constexpr int depth = 8;
    const auto experts = static_cast<int>(matrix.columns);
    TILEWEFT_NO_UNROLL
    for (int first = ptx::lane_index(); first < experts; first += depth * warp_size) {
      std::array<float, depth> elements{};
      with_type(matrix.dtype, [&]<DType Type>() {
        const std::byte* const from = matrix.at(0, row, 0);
        TILEWEFT_UNROLL
        for (int i = 0; i < depth; ++i) {
          const int expert = std::min(first + i * warp_size, experts - 1);
          elements[i] = Packed<Type, 1>::load(from + size_of(Type) * expert * matrix.column_stride)[0];
        }
      });
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (first + i * warp_size < experts) action(first + i * warp_size, elements[i]);
      }
    }
  }

  /// Warp-wide: the largest key, and the lowest place that has it.
  TILEWEFT_DEVICE static int place_of_largest(std::uint32_t key, int place) {
    return static_cast<int>(
        ~ptx::largest_of_lanes(key == ptx::largest_of_lanes(key) ? ~static_cast<std::uint32_t>(place) : 0));
  }

  TILEWEFT_DEVICE static void route(const Params& params, std::uint32_t* keys, std::int64_t token) {
    bool has_nan = false;
    std::uint32_t best = Params::out;
    const auto set_key = [&](int expert, float value) {
      has_nan = has_nan || std::isnan(value);
      keys[expert] = Params::key_of(value);
    };
    for_own_elements(params.logits, token, [&](int expert, float logit) {
      set_key(expert, logit);
      best = std::max(best, keys[expert]);
    });
    const float largest = Params::value_of(ptx::largest_of_lanes(best));
    float sum = 1;  // It cancels, if the chosen scores are normalised.
    if (params.scoring == Scoring::softmax && (params.chooses_by_score() || !params.normalize)) {
      sum = 0;
      for_own_experts(params, [&](int expert) { sum += std::exp(Params::value_of(keys[expert]) - largest); });
      sum = sum_of_lanes(sum);
    }
    if (params.chooses_by_score()) {
      for_own_experts(params,
                      [&](int expert) { set_key(expert, params.score(Params::value_of(keys[expert]), largest, sum)); });
    }
    if (params.bias.data != nullptr)
      for_own_elements(params.bias, 0,
                       [&](int expert, float bias) { set_key(expert, Params::value_of(keys[expert]) + bias); });
    if (params.top_groups < params.groups) drop_groups(params, keys);

    const int lane = ptx::lane_index();
    const int id = choose(params, keys);
    const float score = lane < params.top_k() ? params.score(element_at(params.logits, token, id), largest, sum) : 0;
    const float weight = params.weight(score, sum_of_lanes(score));
    const bool is_valid = ptx::all_lanes(!has_nan);
    if (lane >= params.top_k()) return;
    *reinterpret_cast<int*>(params.ids.at(0, token, lane)) = id;
    set_element(params.weights, token, lane, is_valid ? weight : not_a_number);
  }

  /// Lane g scores group g.
  TILEWEFT_DEVICE static void drop_groups(const Params& params, std::uint32_t* keys) {
    const int lane = ptx::lane_index();
    ptx::sync_warp();
    std::uint32_t key = lane < params.groups ? params.group_key(keys, lane) : Params::out;
    ptx::sync_warp();
    std::uint32_t kept = 0;
    TILEWEFT_NO_UNROLL
    for (int i = 0; i < params.top_groups; ++i) {
      const int group = place_of_largest(key, lane);
      kept |= 1U << static_cast<unsigned>(group);
      if (group == lane) key = Params::out;
    }
    const int size = params.experts() / params.groups;
    for_own_experts(params, [&](int expert) {
      if ((kept >> static_cast<unsigned>(expert / size) & 1U) == 0) keys[expert] = Params::out;
    });
  }

  /// Returns the expert of this lane's slot. A lane keeps its two best keys at hand, and looks again only when both
  /// have been chosen.
  TILEWEFT_DEVICE static int choose(const Params& params, std::uint32_t* keys) {
    struct Candidate {
      std::uint32_t key = Params::out;
      int expert = 0;
    };
    Candidate best;
    Candidate second;
    int left = 0;
    int own = 0;
    TILEWEFT_NO_UNROLL
    for (int slot = 0; slot < params.top_k(); ++slot) {
      if (left == 0) {
        left = 2;
        best = second = {};
        for_own_experts(params, [&](int expert) {
          const Candidate next{keys[expert], expert};
          if (next.key > second.key) second = next.key > best.key ? best : next;
          if (next.key > best.key) best = next;
        });
      }
      const int chosen = place_of_largest(best.key, best.expert);
      if (slot == ptx::lane_index()) own = chosen;
      if (chosen % warp_size == ptx::lane_index()) {
        keys[chosen] = Params::out;
        best = second;
        --left;
      }
    }
    return own;
  }
};

const KernelTable table{describe<Route>("route")};

}  // namespace
}  // namespace tileweft::detail::moe
