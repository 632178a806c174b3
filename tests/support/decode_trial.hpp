#pragma once

#include "tests/support/trial.hpp"
#include "tools/harness/attention/placed_decode.hpp"
#include "tools/harness/attention/verify_attention.hpp"

namespace tileweft::test {

/// Sequences with these numbers of keys, and `queries` each.
inline AttentionSpec decode_spec(const std::vector<int>& keys, int queries = 1, int query_heads = 2,
                                 int key_heads = 1) {
  return {.queries = varlen_side(query_heads, std::vector(keys.size(), queries)), .keys = varlen_side(key_heads, keys)};
}

/// With up to `longest` keys in a sequence, and queries from that list.
inline AttentionSpec random_decode_spec(Dice& dice, int longest, std::initializer_list<int> queries) {
  std::vector<int> keys(dice.between(1, 4));
  for (int& length : keys) length = dice.between(0, 5) == 0 ? 0 : dice.size(longest);
  const int key_heads = dice.between(1, 2);
  const int tokens = dice.pick(queries);
  AttentionSpec spec = decode_spec(keys, tokens, key_heads * dice.pick({1, 2, 4, 7, tokens > 16 ? 1 : 12}), key_heads);
  spec.qk_size = dice.pick({1, 20, 64, 64, 72, 128, 128, 192, 256});
  spec.vo_size = dice.flip() ? spec.qk_size : dice.pick({3, 40, 64, 128, 200});
  spec.dtype = dice.pick({DType::f16, DType::bf16});
  spec.out_dtype = dice.pick({DType::f16, DType::bf16, DType::f32});
  spec.has_sinks = dice.between(0, 3) == 0;
  spec.seed = dice.between(0, 1000);
  spec.options.causal = dice.flip();
  if (dice.flip()) spec.options.window = {dice.pick({-1, 0, 5, 31, 130}), dice.pick({-1, 0, 1, 140})};
  if (dice.flip()) spec.options.scale = dice.pick({0.0F, -0.2F, 1.0F, 30.0F});
  spec.options.softcap = dice.pick({0.0F, 0.0F, 0.0F, 2.0F, 50.0F});
  return spec;
}

/// A decode, placed on every rank and ready to run.
struct DecodeTrial {
  struct Setting {
    Paging paging = {};
    KeyShares shares = {};  ///< Empty for one rank.
    Storage inputs = {};
    Storage outputs = {};
    bool has_gpu_for_each_rank = false;
  };

  DecodeTrial(const AttentionSpec& spec, Device device, Setting setting) : data(spec) {
    if (setting.shares.empty()) setting.shares = even_shares(spec.keys, 1);
    for (int rank = 0; rank < std::ssize(setting.shares); ++rank)
      ranks.emplace_back(data, cache_of(data, setting.shares, rank, setting.paging),
                         setting.has_gpu_for_each_rank ? Device::cuda(rank) : device, setting.inputs, setting.outputs);
  }
  DecodeTrial(const AttentionSpec& spec, Device device, int page_size = 0)
      : DecodeTrial(spec, device, Setting{.paging = {page_size}}) {}

  /// Whether every output is right, with the same bits on every rank, and nothing around the outputs was written.
  [[nodiscard]] testing::AssertionResult is_right() const {
    ranks.front().collect(data);
    if (const Verdict verdict = verify(data); !verdict.passed()) return testing::AssertionFailure() << verdict.text();
    for (const PlacedDecode& rank : ranks) {
      if (bytes_of(rank.o) != bytes_of(ranks.front().o) || bytes_of(rank.lse) != bytes_of(ranks.front().lse))
        return testing::AssertionFailure() << "the ranks differ";
      if (!rank.o.gaps_are_intact() || !rank.lse.gaps_are_intact())
        return testing::AssertionFailure() << "it wrote outside its outputs";
    }
    return testing::AssertionSuccess();
  }

  /// On one device, with a workspace full of NaN.
  [[nodiscard]] testing::AssertionResult computes(int sm_limit = 0) const {
    const PlacedDecode& own = ranks.front();
    const detail::distributed::Needs needs = own.needs();
    const Array workspace(own.q.view().device, DType::f16, {static_cast<std::int64_t>(needs.workspace_bytes / 2)},
                          {.margin = 13});
    workspace.poison();
    own.run(nullptr, {nullptr, {workspace.view().data, needs.workspace_bytes}, sm_limit});
    if (!workspace.gaps_are_intact()) return testing::AssertionFailure() << "it wrote outside its workspace";
    return is_right() << " (" << needs.kernel << ")";
  }

  /// In a world whose heap is no larger than the manual says.
  void in_world(const std::function<void(World&)>& body, WorldOptions options = {}) const {
    options.heap_bytes = decode_heap_bytes(data.spec, static_cast<int>(ranks.size()));
    std::vector<Device> devices;
    devices.reserve(ranks.size());
    for (const PlacedDecode& rank : ranks) devices.push_back(rank.q.view().device);
    run_ranks(devices, body, options);
  }
  void run(World& world, int sm_limit = 0) const { ranks[world.rank()].run(&world, {world.stream(), {}, sm_limit}); }

  AttentionData data;
  std::vector<PlacedDecode> ranks;
};

}  // namespace tileweft::test
