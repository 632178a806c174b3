#include <algorithm>

#include "runtime/device.hpp"
#include "tests/support/closeness.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tileweft/decode.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(Rotations);

/// Random queries, keys and angles, and the definition of their rotation.
struct RotaryTrial {
  RotaryTrial(Dice& dice, Device device, DType dtype, const Dims& sizes, std::int64_t key_heads, Storage storage = {})
      : q(noise(dice, device, dtype, sizes, storage)),
        k(noise(dice, device, dtype, {sizes[0], sizes[1], key_heads, sizes[3]}, storage)),
        size(dice.pick({sizes[3], sizes[3], sizes[3] / 4}) / 2 * 2),
        cos(noise(dice, device, dice.pick({dtype, DType::f32}),
                  {dice.flip() ? sizes[0] : 1, sizes[1], size / dice.between(1, 2)}, dice.storage())),
        sin(noise(dice, device, cos.view().dtype, cos.view().sizes, dice.storage())),
        q_norm(dice, device, dtype, sizes[3]),
        k_norm(dice, device, DType::f32, sizes[3]),
        rotary{cos.view(),
               sin.view(),
               size,
               dice.flip(),
               dice.flip() ? std::optional(q_norm.norm) : std::nullopt,
               dice.flip() ? std::optional(k_norm.norm) : std::nullopt} {}

  [[nodiscard]] std::vector<double> rotated(const Array& heads, const NormTrial* norm) const {
    const std::vector<float> given = values_of(heads);
    const std::vector<double> x = norm != nullptr ? norm->of(given) : std::vector<double>(given.begin(), given.end());
    const std::vector<float> cosines = values_of(cos);
    const std::vector<float> sines = values_of(sin);
    const Dims& sizes = heads.view().sizes;
    const Dims& table = cos.view().sizes;
    std::vector<double> y = x;
    for (std::int64_t i = 0; i < std::ssize(x); ++i) {
      const std::int64_t column = i % sizes[3];
      if (column >= size) continue;
      const bool is_first = rotary.interleaved ? column % 2 == 0 : column < size / 2;
      const std::int64_t apart = rotary.interleaved ? 1 : size / 2;
      const std::int64_t pair = rotary.interleaved ? column / 2 : column % (size / 2);
      const std::int64_t angle =
          i / sizes[3] / sizes[2] % (table[0] * table[1]) * table[2] + (table[2] == size ? column : pair);
      y[i] = x[i] * cosines[angle] + (is_first ? -x[i + apart] : x[i - apart]) * sines[angle];
    }
    return y;
  }

  Array q;
  Array k;
  std::int64_t size;
  Array cos;
  Array sin;
  NormTrial q_norm;
  NormTrial k_norm;
  Rotary rotary;
};

TEST_P(Rotations, EveryFormIsRight) {
  for (int seed = 0; seed < 40; ++seed) {
    Dice dice(seed);
    const DType dtype = dice.pick({DType::f16, DType::bf16});
    const RotaryTrial trial(dice, device(), dtype,
                            {dice.between(1, 3), dice.size(9), dice.pick({1, 6, 37}), dice.pick({1, 21, 64, 128, 256})},
                            dice.pick({0, 1, 5}), dice.storage());
    const std::vector<double> q = trial.rotated(trial.q, trial.rotary.q_norm ? &trial.q_norm : nullptr);
    const std::vector<double> k = trial.rotated(trial.k, trial.rotary.k_norm ? &trial.k_norm : nullptr);
    const Array rotated_q = poisoned(device(), dtype, trial.q.view().sizes, dice.storage());
    rotate(trial.q.view(), trial.k.view(), trial.rotary, rotated_q.view(), trial.k.view(),
           {nullptr, {}, dice.pick({0, 2})});
    ASSERT_TRUE(is_near(rotated_q, q, rounding_share(dtype))) << "seed " << seed;
    ASSERT_TRUE(is_near(trial.k, k, rounding_share(dtype))) << "seed " << seed;
  }
}

Array integers_on(Device device, const std::vector<int>& values, const Dims& sizes) {
  return copy_on(device, {values.data(), DType::i32, Device::cpu(), sizes});
}

/// Runs `append_and_decode`, and its three steps on a copy of the cache. Both must leave the same bits in the cache.
/// With `in_layer`, the call is as a model's layer makes it.
void compare_with_steps(Dice& dice, Device device, std::vector<int> lengths, int tokens, int key_heads, int size,
                        bool in_layer = false) {
  const auto sequences = std::ssize(lengths);
  const int page_size = dice.pick({1, 7, 16});
  const int pages = (std::ranges::max(lengths) + tokens) / page_size + 1;
  const DType dtype = dice.pick({DType::f16, DType::bf16});
  const int value_size = dice.pick({size, size, 40});
  const Storage storage = in_layer || dice.flip() ? Storage{} : dice.storage();
  const RotaryTrial trial(
      dice, device, dtype,
      {sequences, tokens, key_heads * (key_heads > 2 ? 1 : dice.pick({1, 4, 7, in_layer ? 8 : 17})), size}, key_heads,
      storage);
  const Array new_v = noise(dice, device, dtype, {sequences, tokens, key_heads, value_size}, storage);
  std::vector<int> table(sequences * pages);
  std::iota(table.rbegin(), table.rend(), 0);
  // Only a GPU takes a full sequence or a missing page, and gives NaN.
  for (int faulty = 1; device.is_cuda() && faulty < std::min<int>(sequences, 3); ++faulty) {
    const int fault = dice.between(0, 4);
    if (fault == 0) lengths[faulty] = pages * page_size;
    if (fault == 1) table[faulty * pages + dice.pick({0, lengths[faulty] / page_size})] = -1;
  }
  const Array length_list = integers_on(device, lengths, {sequences});
  const Array page_table = integers_on(device, table, {sequences, pages});
  DecodeOptions options{.cache_seqlens = length_list.view(),
                        .block_table = page_table.view(),
                        .causal = true,
                        .window = {dice.pick({-1, -1, 40}), -1},
                        .constant_lists = in_layer || dice.flip()};
  const auto state = [&] {
    Dice same(0);
    return std::array{noise(same, device, dtype, {sequences * pages, page_size, key_heads, size}),
                      noise(same, device, dtype, {sequences * pages, page_size, key_heads, value_size}),
                      poisoned(device, dtype, {sequences, tokens, trial.q.view().sizes[2], value_size})};
  };
  const Launch launch{nullptr, {}, in_layer ? 0 : dice.pick({0, 0, 3})};
  const std::array fused = state();
  append_and_decode({trial.q.view(), trial.k.view(), new_v.view(), trial.rotary}, fused[0].view(), fused[1].view(),
                    fused[2].view(), options, launch);
  const std::array apart = state();
  rotate(trial.q.view(), trial.k.view(), trial.rotary, trial.q.view(), trial.k.view());
  append_to_cache(trial.k.view(), new_v.view(), length_list.view(), apart[0].view(), apart[1].view(),
                  {page_table.view()});
  options.appended = tokens;
  decode(trial.q.view(), apart[0].view(), apart[1].view(), apart[2].view(), options, launch);
  EXPECT_TRUE(bytes_of(fused[0]) == bytes_of(apart[0]));
  EXPECT_TRUE(bytes_of(fused[1]) == bytes_of(apart[1]));
  const std::vector<float> expected = values_of(apart[2]);
  EXPECT_TRUE(is_near(fused[2], {expected.begin(), expected.end()}, 4 * rounding_share(dtype)));
  EXPECT_FALSE(std::isnan(values_of(fused[2]).front()));
}

TEST_P(Rotations, JoinTheAppendAndTheDecode) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    std::vector<int> lengths(dice.between(1, 4));
    for (int& length : lengths) length = dice.pick({0, 31, 32, dice.between(1, 300)});
    compare_with_steps(dice, device(), lengths, dice.pick({1, 1, 1, 3}), dice.between(1, 2),
                       dice.pick({20, 64, 128, 128, 256}));
  }
}

TEST_P(Rotations, DecodeOneOrTwoSequencesOfALayer) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int longest =
        device().is_cuda() ? 150 * detail::processor_count(device()) : 300;  // Several KV blocks for a warp.
    std::vector<int> lengths(dice.between(1, 2));
    for (int& length : lengths) length = dice.pick({0, 31, 32, 192, dice.between(1, longest), longest});
    compare_with_steps(dice, device(), lengths, 1, dice.pick({1, 2, 2, 4}), dice.pick({40, 64, 128}), true);
  }
}

TEST_P(Rotations, AppendEveryHeadOfAnItem) {
  Dice dice(1);
  std::vector<int> lengths(64);
  for (int& length : lengths) length = dice.between(0, 7) == 0 ? 33 : 2;
  compare_with_steps(dice, device(), lengths, 1, 8, 16);
}

TEST_P(Rotations, RefuseBadArgumentsBeforeAppending) {
  Dice dice(0);
  const RotaryTrial trial(dice, device(), DType::f16, {1, 1, 2, 8}, 1);
  const Array k = poisoned(device(), DType::f16, {1, 4, 1, 8});
  const Array v = poisoned(device(), DType::f16, {1, 4, 1, 8});
  const Array o(device(), DType::f16, {1, 1, 3, 8});
  const Array lengths = integers_on(device(), {0}, {1});
  const NewTokens tokens{trial.q.view(), trial.k.view(), trial.k.view(), trial.rotary};
  EXPECT_TRUE(refuses([&] { append_and_decode(tokens, k.view(), v.view(), o.view(), {}); }, "must have cache_seqlens"));
  EXPECT_TRUE(
      refuses([&] { append_and_decode(tokens, k.view(), v.view(), o.view(), {lengths.view()}); }, "[1, 1, 3, 8]"));
  EXPECT_TRUE(is_all_nan(k));
}

}  // namespace
}  // namespace tileweft::test
