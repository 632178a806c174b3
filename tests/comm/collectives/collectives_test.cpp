#include "tileweft/collectives.hpp"

#include "comm/state.hpp"
#include "runtime/numbers.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"
#include "tools/harness/comm/payload.hpp"
#include "tools/harness/comm/stress.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(Collectives);

struct Shape {
  explicit Shape(Dice& dice)
      : ranks(dice.pick({1, 2, 3, 5})),
        dim(dice.pick({-1, -2, 1, 2})),
        dtype(dice.pick({DType::f16, DType::bf16, DType::f32})),
        sizes{dice.between(1, 2), dice.size(100), dice.size(150)} {}

  [[nodiscard]] Tensor shard(const Array& whole, int rank) const {
    return whole.view().slice(dim, shard_range(sizes[dim], rank, ranks));
  }

  int ranks;
  int dim;
  DType dtype;
  Dims sizes;
};

TEST_P(Collectives, AllGatherKeepsEveryBit) {
  for (int seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    const Shape shape(dice);
    // Arbitrary bits, among them NaNs, infinities and subnormals.
    const Array whole(Device::cpu(), shape.dtype, shape.sizes);
    for (std::size_t i = 0; i < whole.bytes(); ++i)
      static_cast<std::uint8_t*>(whole.view().data)[i] = random_bits(seed, i);
    std::vector<Array> shards;
    std::vector<Array> results;
    for (int rank = 0; rank < shape.ranks; ++rank) {
      shards.push_back(Array::copy_of(shape.shard(whole, rank), device(), shape.dtype, dice.storage()));
      results.emplace_back(device(), shape.dtype, shape.sizes, dice.storage()).poison();
    }
    run_ranks(
        std::vector(shape.ranks, device()),
        [&](World& world) {
          all_gather(world, shards[world.rank()].view(), results[world.rank()].view(), {.dim = shape.dim});
        },
        small_heap);
    for (const Array& result : results) {
      ASSERT_TRUE(bytes_of(result) == bytes_of(whole) && result.gaps_are_intact()) << "seed " << seed;
    }
  }
}

TEST_P(Collectives, ReduceScatterSumsInRankOrderAndRoundsOnce) {
  for (int seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    const Shape shape(dice);
    const DType out_dtype = dice.pick({shape.dtype, DType::f32});
    std::vector<Array> terms;
    std::vector<Array> results;
    std::vector<float> sums(shape.sizes[0] * shape.sizes[1] * shape.sizes[2], -0.0F);
    for (int rank = 0; rank < shape.ranks; ++rank) {
      const Array term = random_array(shape.dtype, shape.sizes, Values::normal, seed * 10 + rank);
      std::ranges::transform(sums, values_of(term), sums.begin(), std::plus());
      terms.push_back(Array::copy_of(term.view(), device(), shape.dtype, dice.storage()));
      results.emplace_back(device(), out_dtype, shape.shard(term, rank).sizes, dice.storage()).poison();
    }
    run_ranks(
        std::vector(shape.ranks, device()),
        [&](World& world) {
          reduce_scatter(world, terms[world.rank()].view(), results[world.rank()].view(), {.dim = shape.dim});
        },
        small_heap);
    const Array whole = Array::copy_of({sums.data(), DType::f32, Device::cpu(), shape.sizes}, Device::cpu(), out_dtype);
    for (int rank = 0; const Array& result : results) {
      const Array expected = Array::copy_of(shape.shard(whole, rank++), Device::cpu(), out_dtype);
      ASSERT_TRUE(bytes_of(result) == bytes_of(expected) && result.gaps_are_intact()) << "seed " << seed;
    }
  }
}

TEST_P(Collectives, NeedNoMoreHeapForNarrowRows) {
  // As PyTorch presents a vector, and a matrix that is split along its last dimension.
  for (const Dims& sizes : {Dims{1, 30000, 1}, Dims{100, 300, 1}}) {
    const Array term = random_array(DType::bf16, sizes, Values::integers, 1);
    const std::array wholes{Array::copy_of(term.view(), device(), DType::bf16),
                            Array::copy_of(term.view(), device(), DType::bf16)};
    const auto body = [&](World& world) {
      const Tensor whole = wholes.at(world.rank()).view();
      const Tensor shard = whole.slice(1, shard_range(sizes[1], world.rank(), 2));
      reduce_scatter(world, whole, shard, {.dim = 1});
      all_gather(world, shard, whole, {.dim = 1});
    };
    run_ranks(std::vector(2, device()), body, {.heap_bytes = 64U << 10U});
    std::vector<float> doubled = values_of(term);
    for (float& value : doubled) value *= 2;
    for (const Array& whole : wholes) EXPECT_EQ(values_of(whole), doubled);
  }
}

TEST_P(Collectives, AllReduceAndBroadcastTakeOtherStridesOnEachRank) {
  for (int seed = 0; seed < 12; ++seed) {
    Dice dice(seed);
    const Shape shape(dice);
    const auto algorithm =
        seed % 2 == 0 && shape.ranks < 5 ? AllReduceAlgorithm::one_shot : AllReduceAlgorithm::two_shot;
    std::vector<float> sums(shape.sizes[0] * shape.sizes[1] * shape.sizes[2]);
    std::vector<Array> terms;
    std::vector<Array> results;
    for (int rank = 0; rank < shape.ranks; ++rank) {
      const Array term = random_array(shape.dtype, shape.sizes, Values::integers, seed * 10 + rank);
      std::ranges::transform(sums, values_of(term), sums.begin(), std::plus());
      terms.push_back(Array::copy_of(term.view(), device(), shape.dtype, dice.storage()));
      results.emplace_back(device(), shape.dtype, shape.sizes, dice.storage()).poison();
    }
    const std::string sent = bytes_of(terms.back());
    const auto body = [&](World& world) {
      all_reduce(world, terms[world.rank()].view(), results[world.rank()].view(), {algorithm});
      broadcast(world, terms[world.rank()].view(), {.root = shape.ranks - 1});
    };
    // On a GPU, a small heap only makes for more rounds.
    run_ranks(std::vector(shape.ranks, device()), body, {.heap_bytes = device().is_cuda() ? 48U << 10U : 1U << 20U});
    for (int rank = 0; rank < shape.ranks; ++rank) {
      ASSERT_TRUE(values_of(results[rank]) == sums && results[rank].gaps_are_intact()) << "seed " << seed;
      ASSERT_TRUE(bytes_of(terms[rank]) == sent && terms[rank].gaps_are_intact()) << "seed " << seed;
    }
  }
}

TEST_P(Collectives, AMixWithDelaysIsRightAcrossTheWrapOfTheEpoch) {
  const bool is_quick = device().is_cuda() && !gpu_is_emulated();
  const StressSpec spec{
      .calls = is_quick ? 100'000 : 200, .largest_log2 = is_quick ? 19 : 14, .delays = !gpu_is_emulated()};
  const auto body = [&](World& world) {
    const Verdict verdict = stress_collectives(world, spec);
    EXPECT_TRUE(verdict.passed()) << verdict.first_wrong;
    EXPECT_GT(verdict.checked, spec.calls * 100);
    detail::Control control{};
    detail::copy_and_wait(device(), &control, detail::comm::WorldState::of(world).handle().own.control, sizeof control,
                          world.stream());
    EXPECT_GE(control.calls, spec.calls);
    EXPECT_LT(control.epoch, detail::first_epoch);
  };
  run_ranks(std::vector(is_quick ? 8 : 3, device()), body,
            {.heap_bytes = device().is_cuda() ? 1U << 20U : stress_heap_bytes});
}

TEST(CollectiveVerification, RejectsAStaleResultAndAZeroOfTheWrongSign) {
  run_ranks({Device::cpu()}, [](World& world) {
    const Payload payload(world, DType::f32, 2000, 0);
    const CollectiveCall call{.operation = detail::Operation::all_reduce, .columns = 1000};
    std::vector<float> sums(1000);
    const auto* result = reinterpret_cast<const std::byte*>(sums.data());
    payload.enqueue(call, sums.data());
    EXPECT_TRUE(payload.verify(call, result).passed());
    EXPECT_FALSE(payload.verify({.operation = call.operation, .columns = 1000, .first = 8}, result).passed());
    for (const int kind : {FP_ZERO, FP_SUBNORMAL, FP_INFINITE, FP_NAN})
      EXPECT_TRUE(std::ranges::any_of(sums, [&](float sum) { return std::fpclassify(sum) == kind; }));
    for (float& sum : sums) sum += 0;
    EXPECT_FALSE(payload.verify(call, result).passed());
  });
}

TEST_P(Collectives, ThatDifferOrLackARankFailWithNaN) {
  using Call = std::function<void(World&, const Tensor&)>;
  const Call small = [](World& world, const Tensor& x) { all_reduce(world, x, x); };
  const Call large = [](World& world, const Tensor& x) { all_reduce(world, x, x, {AllReduceAlgorithm::two_shot}); };
  const Call shorter = [&](World& world, const Tensor& x) { small(world, x.slice(0, {0, 3})); };
  const Call other = [](World& world, const Tensor& /*x*/) { barrier(world); };
  const Call none = [](World& /*world*/, const Tensor& /*x*/) {};
  for (const Call* usual : {&small, &large}) {
    for (const Call* odd : {&shorter, &other, &none}) {
      const Array start = random_array(DType::f16, {4, 100}, Values::integers, 1);
      const std::array arrays{Array::copy_of(start.view(), device(), DType::f16),
                              Array::copy_of(start.view(), device(), DType::f16)};
      const auto body = [&](World& world) {
        (*(world.rank() == 0 ? usual : odd))(world, arrays.at(world.rank()).view());
      };
      const WorldOptions options{1U << 20U, std::chrono::milliseconds(odd == &none ? 100 : 30'000)};
      EXPECT_TRUE(refuses([&] { run_ranks({device(), device()}, body, options); },
                          odd == &none ? "for rank 1" : "differs from rank", ErrorKind::world_failed));
      EXPECT_TRUE(is_all_nan(arrays[0]));
    }
  }
}

TEST_P(Collectives, WorkInPlace) {
  const Array start = random_array(DType::f32, {7, 12}, Values::integers, 1);
  const std::array arrays{Array::copy_of(start.view(), device(), DType::f32),
                          Array::copy_of(start.view(), device(), DType::f32)};
  run_ranks(
      {device(), device()},
      [&](World& world) {
        const Tensor whole = arrays.at(world.rank()).view();
        const Tensor own = whole.slice(0, shard_range(7, world.rank(), 2));
        reduce_scatter(world, whole, own);
        all_gather(world, own, whole);
      },
      small_heap);
  std::vector<float> doubled = values_of(start);
  for (float& value : doubled) value *= 2;
  for (const Array& array : arrays) EXPECT_EQ(values_of(array), doubled);
}

TEST_P(Collectives, NameBadArguments) {
  const Array whole(device(), DType::f16, {4, 8});
  const Array other(device(), DType::f32, {4, 8});
  run_ranks(
      {device()},
      [&](World& world) {
        EXPECT_TRUE(
            refuses([&] { all_gather(world, other.view(), whole.view()); }, "whole is f16", ErrorKind::wrong_type));
        EXPECT_TRUE(refuses([&] { all_gather(world, whole.view(), whole.view(), {.dim = 2}); }, "dim is 2"));
        EXPECT_TRUE(refuses([&] { reduce_scatter(world, other.view(), whole.view().slice(0, {0, 3})); },
                            "shard is [3, 8], but rank 0's part of [4, 8] is [4, 8]"));
        const Tensor left = whole.view().slice(1, {0, 4});
        EXPECT_TRUE(refuses([&] { all_reduce(world, left, whole.view().slice(1, {2, 6})); }, "term overlaps sum"));
        EXPECT_TRUE(refuses([&] { all_gather(world, left.transposed(), left); }, "overlaps"));
        EXPECT_TRUE(refuses([&] { all_reduce(world, left.slice(0, {0, 2}), whole.view().slice(1, {4, 8})); },
                            "must have term's shape"));
        EXPECT_TRUE(refuses([&] { broadcast(world, left, {.root = 1}); }, "root is 1"));
      },
      small_heap);
}

}  // namespace
}  // namespace tileweft::test
