// Sampling without a sort. First, several blocks share a row, and summarise each group of its tokens. The last of them
// to finish then draws from the summaries, and reads again only the groups that can matter:
//
// - Top-k bisects for the k-th largest logit, in the k or so groups with the largest maxima.
// - Top-p rejects. If the tokens ahead of the drawn one already hold enough mass, it draws again among those tokens.
//   A token's noise stays the same, so this ends at the kept token with the highest score, after about 1 - ln(p) draws.
//
// The groups and the order of the sums do not depend on how many blocks there are.

#include "kernels/describe.hpp"
#include "kernels/tile/elements.hpp"
#include "sampling/reduction.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::sampling {
namespace {

constexpr int warps = BlockReduction::warps;
constexpr int block_threads = warps * warp_size;

/// A place in the order of top-p, where larger logits come first, and of equal ones the higher token.
struct Cut {
  float logit;
  int token = -1;

  [[nodiscard]] TILEWEFT_DEVICE bool keeps(float its_logit, int its_token) const {
    return its_logit > logit || (its_logit == logit && its_token > token);
  }
};

/// One block's work on one row. The public functions are block-wide.
class Row {
 public:
  TILEWEFT_DEVICE Row(const SampleParams& params, int row, BlockReduction& block)
      : matrix_(params.logits),
        logits_(params.logits.at(0, row, 0)),
        summaries_(params.summaries + std::int64_t{row} * params.groups()),
        groups_(params.groups()),
        rule_(params.rule(row)),
        block_(block) {}

  TILEWEFT_DEVICE void summarise(int slice, int slices) const {
    TILEWEFT_NO_UNROLL
    for (int group = slice + ptx::thread_index() / warp_size * slices; group < groups_; group += warps * slices) {
      const Octet logits = load(group);
      Max max;
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) max.merge({logits[i]});
      max = merge_in_warp(max);
      Best best;
      Sum mass;
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int token = first_token(group) + i;
        best.merge({rule_.score(logits[i], max.value, token), token});
        mass.merge({ptx::exp2(rule_.log_odds(logits[i], max.value))});
      }
      best = merge_in_warp(best);
      mass = merge_in_warp(mass);
      if (ptx::lane_index() == 0) summaries_[group] = {max.value, mass.value, best.score, best.token};
    }
  }

  /// Once all groups have their summaries.
  TILEWEFT_DEVICE int draw() {
    max_ = over_groups<Max>([](const GroupSummary& group) { return Max{group.max}; }).value;
    Best best = over_groups<Best>([&](const GroupSummary& group) { return best_of(group); });
    if (best.score == impossible || (rule_.top_k == 0 && !(rule_.top_p < 1))) return best.token;

    Cut cut{rule_.top_k == 0 ? -largest : kth_largest()};
    const float total = rule_.top_k == 0 ? whole_mass() : mass_before(cut);
    while (true) {
      if (!cut.keeps(logit_of(best.token), best.token)) best = best_before(cut);
      if (!(rule_.top_p < 1)) return best.token;
      cut = {logit_of(best.token), best.token};
      const float ahead = mass_before(cut);
      if (ahead == 0 || ahead < rule_.top_p * total) return best.token;
    }
  }

 private:
  TILEWEFT_DEVICE static int first_token(int group) { return group * group_size + ptx::lane_index() * 8; }

  [[nodiscard]] TILEWEFT_DEVICE float logit_of(int token) const {
    float logit = 0;
    with_type(matrix_.dtype, [&]<DType Type>() { logit = read<Type>(token); });
    return cleaned(logit);
  }

  template <DType Type>
  [[nodiscard]] TILEWEFT_DEVICE float read(int token) const {
    return Packed<Type, 1>::load(logits_ + token * matrix_.column_stride * size_of(Type))[0];
  }

  /// This lane's part of a group.
  [[nodiscard]] TILEWEFT_DEVICE Octet load(int group) const {
    const int first = first_token(group);
    const int count = static_cast<int>(matrix_.columns) - first;
    const bool is_aligned = matrix_.column_stride == 1 && reinterpret_cast<std::uintptr_t>(logits_) % 16 == 0;
    Octet logits{};
    with_type(matrix_.dtype, [&]<DType Type>() {
      if (is_aligned && count >= 8) {
        const auto packed = Packed<Type, 8>::load(logits_ + std::int64_t{first} * size_of(Type));
        TILEWEFT_UNROLL
        for (int i = 0; i < 8; ++i) logits[i] = packed[i];
      } else {
        TILEWEFT_UNROLL
        for (int i = 0; i < 8; ++i) logits[i] = i < count ? read<Type>(first + i) : impossible;
      }
    });
    TILEWEFT_UNROLL
    for (int i = 0; i < 8; ++i) logits[i] = cleaned(logits[i]);
    return logits;
  }

  /// Merges `value_of(summary)` of all groups.
  template <class Value, class ValueOf>
  [[nodiscard]] TILEWEFT_DEVICE Value over_groups(const ValueOf& value_of) const {
    Value value;
    TILEWEFT_NO_UNROLL
    for (int group = ptx::thread_index(); group < groups_; group += block_threads)
      value.merge(value_of(summaries_[group]));
    return block_.merge(value);
  }

  /// Merges `value_of(logit, token)` of all tokens in the groups whose summary `matters`. Neighbouring groups go to
  /// different warps, since a vocabulary's likely tokens lie close together.
  template <class Value, class Matters, class ValueOf>
  [[nodiscard]] TILEWEFT_DEVICE Value over_tokens(const Matters& matters, const ValueOf& value_of) const {
    const int lane = ptx::lane_index();
    Value value;
    TILEWEFT_NO_UNROLL
    for (int first = ptx::thread_index() / warp_size; first < groups_; first += block_threads) {
      const int own = first + lane * warps;
      const bool is_wanted = own < groups_ && matters(summaries_[own]);
      TILEWEFT_NO_UNROLL
      for (unsigned left = ptx::sum_lanes(is_wanted ? 1 << lane : 0); left != 0; left &= left - 1) {
        const int lowest_bit = ptx::count_lanes(left << lane == 0);
        const int group = first + lowest_bit * warps;
        const Octet logits = load(group);
        TILEWEFT_UNROLL
        for (int i = 0; i < 8; ++i) value.merge(value_of(logits[i], first_token(group) + i));
      }
    }
    return block_.merge(value);
  }

  [[nodiscard]] TILEWEFT_DEVICE Best best_of(const GroupSummary& group) const {
    return {group.score + rule_.log_odds(group.max, max_), group.token};
  }

  /// Only a group whose own best token is cut off, and beats all that are not, needs to be read.
  [[nodiscard]] TILEWEFT_DEVICE Best best_before(Cut cut) const {
    Best best = over_groups<Best>([&](const GroupSummary& group) {
      return group.max >= cut.logit && cut.keeps(logit_of(group.token), group.token) ? best_of(group) : Best{};
    });
    best.merge(over_tokens<Best>(
        [&](const GroupSummary& group) { return group.max >= cut.logit && best_of(group).score > best.score; },
        [&](float logit, int token) {
          return Best{cut.keeps(logit, token) ? rule_.score(logit, max_, token) : impossible, token};
        }));
    return best;
  }

  [[nodiscard]] TILEWEFT_DEVICE float whole_mass() const {
    const auto mass_of = [&](const GroupSummary& group) {
      return Sum{group.mass * ptx::exp2(rule_.log_odds(group.max, max_))};
    };
    return over_groups<Sum>(mass_of).value;
  }

  [[nodiscard]] TILEWEFT_DEVICE float mass_before(Cut cut) const {
    const auto mass_of = [&](float logit, int token) {
      return Sum{cut.keeps(logit, token) ? ptx::exp2(rule_.log_odds(logit, max_)) : 0};
    };
    return over_tokens<Sum>([&](const GroupSummary& group) { return group.max >= cut.logit; }, mass_of).value;
  }

  /// A number that the maxima of k groups reach, or else the least finite one. It is found bit by bit, to 16 bits.
  [[nodiscard]] TILEWEFT_DEVICE float bound_on_kth_largest() const {
    constexpr std::uint32_t sign = 1U << 31U;
    // Floats, in the order of unsigned keys.
    const auto float_of = [](std::uint32_t key) { return std::bit_cast<float>(key >= sign ? key - sign : ~key); };
    Max own{impossible};
    TILEWEFT_NO_UNROLL
    for (int group = ptx::thread_index(); group < groups_; group += block_threads) own.merge({summaries_[group].max});
    std::uint32_t key = 0;
    TILEWEFT_NO_UNROLL
    for (std::uint32_t bit = sign; bit >= 1U << 16U; bit /= 2) {
      if (block_.count(own.value >= float_of(key + bit)) >= rule_.top_k) key += bit;
    }
    return std::fmax(float_of(key), -largest);
  }

  /// A finite number that just the logits which top-k keeps reach.
  [[nodiscard]] TILEWEFT_DEVICE float kth_largest() const {
    float low = bound_on_kth_largest();
    for (float high = max_; low < high;) {
      const float middle = low / 2 + high / 2;
      const float pivot = low < middle && middle < high ? middle : high;
      const auto split = over_tokens<Split>(
          [&](const GroupSummary& group) { return group.max >= low; },
          [&](float logit, int /*token*/) { return logit >= pivot ? Split{1, logit} : Split{.most_below = logit}; });
      if (split.count == rule_.top_k) return pivot;
      if (split.count > rule_.top_k) {
        low = split.least_above;
      } else {
        high = split.most_below;
      }
    }
    return low;
  }

  const Matrix& matrix_;
  const std::byte* logits_;
  GroupSummary* summaries_;
  int groups_;
  Rule rule_;
  BlockReduction& block_;
  float max_ = 0;
};

struct Sample {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_sm = 1;
  using Params = SampleParams;
  struct Shared {
    BlockReduction block;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    const bool is_leader = ptx::thread_index() == 0;
    TILEWEFT_NO_UNROLL
    for (int item = ptx::block_index(); item < params.logits.rows * params.slices; item += ptx::block_count()) {
      const int index = item / params.slices;
      Row row(params, index, shared.block);
      row.summarise(item % params.slices, params.slices);
      ptx::sync_block();
      if (params.slices > 1) {
        const bool is_last = is_leader && ptx::increment_global(params.counters[index]) == params.slices - 1;
        if (is_last) params.counters[index] = 0;
        if (shared.block.count(is_last) == 0) continue;
      }
      const int token = row.draw();
      if (is_leader) params.store(index, token);
    }
  }
};

const KernelTable table{describe<Sample>("sample")};

}  // namespace
}  // namespace tileweft::detail::sampling
