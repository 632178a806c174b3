#include "kernels/describe.hpp"
#include "moe/kernel/elements.hpp"
#include "moe/routing.hpp"
#include "tileweft/detail/ptx/compare.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

namespace tileweft::detail::moe {
namespace {

/// A warp routes a token. Lane l keeps the keys of `Count` experts, l, l + 32 and so on, and ends with slot l.
///
/// For a few tokens, most of the time goes to fetching instructions. So a router that does not choose `ByScore` has a
/// kernel without that code.
template <int Count, bool ByScore>
struct Route {
  using Params = RouteParams;
  using Keys = std::array<std::uint32_t, Count>;
  using Shared = std::array<std::array<std::uint32_t, ByScore ? Count * warp_size : 1>, Params::warps>;
  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = Count <= 8 ? 4 : 2;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    std::int64_t token = ptx::block_index() * params.block_tokens + warp;
    const bool is_idle = warp >= params.block_tokens || token >= params.logits.rows;
    // An idle warp goes through the code at once, on no token, and so fetches the instructions for the others.
    if (is_idle && warp < Params::warps - 1) return;
    if (!is_idle) {
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
    }
    TILEWEFT_NO_UNROLL
    do {
      route(params, shared[warp].data(), token, is_idle);
      token += ptx::block_count() * params.block_tokens;
    } while (!is_idle && token < params.logits.rows);
  }

 private:
  using Values = std::array<float, Count>;

  TILEWEFT_DEVICE static int expert_at(int i) { return i * warp_size + ptx::lane_index(); }

  /// This lane's elements of a row. Those past its end repeat the last.
  TILEWEFT_DEVICE static Values load(const Matrix& matrix, std::int64_t row) {
    Values values{};
    with_type(matrix.dtype, [&]<DType Type>() {
      const std::byte* const from = matrix.data + size_of(Type) * row * matrix.row_stride;
      TILEWEFT_UNROLL
      for (int i = 0; i < Count; ++i) {
        const int expert = std::min(expert_at(i), static_cast<int>(matrix.columns) - 1);
        values[i] = Packed<Type, 1>::load(from + size_of(Type) * expert * matrix.column_stride)[0];
      }
    });
    return values;
  }

  TILEWEFT_DEVICE static Keys keys_of(const Params& params, const Values& values) {
    Keys keys;
    TILEWEFT_UNROLL
    for (int i = 0; i < Count; ++i) keys[i] = expert_at(i) < params.experts() ? Params::key_of(values[i]) : Params::out;
    return keys;
  }

  TILEWEFT_DEVICE static std::uint32_t largest_of(const Keys& keys) {
    std::uint32_t largest = keys[0];
    TILEWEFT_UNROLL
    for (int i = 1; i < Count; ++i) largest = std::max(largest, keys[i]);
    return largest;
  }

  /// Warp-wide: the lowest `place` among the lanes with `has_it`.
  TILEWEFT_DEVICE static int lowest_place(bool has_it, int place) {
    return static_cast<int>(~ptx::largest_of_lanes(has_it ? ~static_cast<std::uint32_t>(place) : 0));
  }

  TILEWEFT_DEVICE static void route(const Params& params, std::uint32_t* all_keys, std::int64_t token, bool is_idle) {
    const int lane = ptx::lane_index();
    Values values = is_idle ? Values{} : load(params.logits, token);
    Keys keys = keys_of(params, values);
    const float largest = Params::value_of(ptx::largest_of_lanes(largest_of(keys)));
    float sum = 1;  // It cancels, if the chosen scores are normalised.
    if (params.scoring == Scoring::softmax && (ByScore || !params.normalize)) {
      sum = 0;
      TILEWEFT_UNROLL
      for (int i = 0; i < Count; ++i) sum += expert_at(i) < params.experts() ? std::exp(values[i] - largest) : 0;
      sum = sum_of_lanes(sum);
    }
    if constexpr (ByScore) {
      const Values biases = is_idle || params.bias.data == nullptr ? Values{} : load(params.bias, 0);
      TILEWEFT_UNROLL
      for (int i = 0; i < Count; ++i) values[i] = params.score(values[i], largest, sum) + biases[i];
      keys = keys_of(params, values);
      if (params.top_groups < params.groups) drop_groups(params, keys, all_keys);
    }
    bool has_nan = false;
    TILEWEFT_UNROLL
    for (int i = 0; i < Count; ++i) has_nan |= std::isnan(values[i]);
    const bool is_valid = ptx::all_lanes(!has_nan);

    const auto [id, key] = choose(params, keys);
    const float logit = ByScore && !is_idle ? element_at(params.logits, token, id) : Params::value_of(key);
    const float score = lane < params.top_k() ? params.score(logit, largest, sum) : 0;
    const float weight = params.weight(score, sum_of_lanes(score));
    const auto stored = std::bit_cast<float>(ptx::opaque(std::bit_cast<int>(is_valid ? weight : float{not_a_number})));
    if (lane >= params.top_k() || is_idle) return;
    *reinterpret_cast<int*>(params.ids.at(0, token, lane)) = id;
    set_element(params.weights, token, lane, stored);
  }

  /// Lane g scores group g, from the keys in shared memory.
  TILEWEFT_DEVICE static void drop_groups(const Params& params, Keys& keys, std::uint32_t* all_keys) {
    const int lane = ptx::lane_index();
    TILEWEFT_UNROLL
    for (int i = 0; i < Count; ++i) all_keys[expert_at(i)] = keys[i];
    ptx::sync_warp();
    std::uint32_t key = lane < params.groups ? params.group_key(all_keys, lane) : Params::out;
    ptx::sync_warp();
    std::uint32_t kept = 0;
    TILEWEFT_NO_UNROLL
    for (int i = 0; i < params.top_groups; ++i) {
      const int group = lowest_place(key == ptx::largest_of_lanes(key), lane);
      kept |= 1U << static_cast<unsigned>(group);
      if (group == lane) key = Params::out;
    }
    const int size = params.experts() / params.groups;
    TILEWEFT_UNROLL
    for (int i = 0; i < Count; ++i) {
      if ((kept >> static_cast<unsigned>(expert_at(i) / size % warp_size) & 1U) == 0) keys[i] = Params::out;
    }
  }

  /// Returns the expert of this lane's slot, and its key.
  TILEWEFT_DEVICE static std::pair<int, std::uint32_t> choose(const Params& params, Keys keys) {
    std::pair<int, std::uint32_t> own{};
    TILEWEFT_NO_UNROLL
    for (int slot = 0; slot < params.top_k(); ++slot) {
      const std::uint32_t best = largest_of(keys);
      const std::uint32_t largest = ptx::largest_of_lanes(best);
      int expert = 0;
      TILEWEFT_UNROLL
      for (int i = Count - 1; i >= 0; --i) expert = keys[i] == best ? expert_at(i) : expert;
      const int chosen = lowest_place(best == largest, expert);
      TILEWEFT_UNROLL
      for (int i = 0; i < Count; ++i) keys[i] = expert_at(i) == chosen ? Params::out : keys[i];
      if (slot == ptx::lane_index()) own = {chosen, largest};
    }
    return own;
  }
};

template <int Count, bool ByScore>
Kernel describe_route() {
  return describe<Route<Count, ByScore>>(RouteParams::kernel(Count * warp_size, ByScore));
}

const KernelTable table{describe_route<4, false>(),  describe_route<4, true>(),   describe_route<8, false>(),
                        describe_route<8, true>(),   describe_route<16, false>(), describe_route<16, true>(),
                        describe_route<32, false>(), describe_route<32, true>()};

}  // namespace
}  // namespace tileweft::detail::moe
