#include <cmath>

#include "runtime/numbers.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"
#include "tileweft/collectives.hpp"
#include "tools/harness/array_helpers.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(AllReduceRmsNorm);

/// Random arguments on every rank, with other strides and overlaps on each.
class NormTrial {
 public:
  NormTrial(Dice& dice, Device device, int ranks, DType dtype, const Dims& sizes)
      : dtype_(dtype), columns_(sizes[-1]), sums_(static_cast<std::size_t>(element_count(sizes))) {
    const auto draw = [&](DType type, const Dims& shape) {
      return random_array(type, shape, Values::normal, dice.between(0, 1 << 30));
    };
    const auto place = [&](const Array& host) { return copy_on(device, host.view(), dice.storage()); };
    const auto fresh = [&] {
      Array array(device, dtype, sizes, dice.storage());
      array.poison();
      return array;
    };
    const Array weight = draw(dice.pick({dtype, DType::f32}), {columns_});
    const Array residual = draw(dtype, sizes);
    const bool has_weight = dice.between(0, 3) > 0;
    const bool has_residual = dice.between(0, 3) > 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const Array term = draw(dtype, sizes);
      std::ranges::transform(sums_, values_of(term), sums_.begin(), std::plus());
      Rank& own = ranks_.emplace_back(Rank{place(term), fresh(), fresh()});
      if (has_weight) own.weight = copy_on(device, weight.view(), {.margin = dice.between(0, 1)});
      if (has_residual) own.residual = place(residual);
      if (dice.flip()) own.y = own.term;
      if (dice.flip()) own.sum = own.residual.value_or(own.sum);
      if (dice.flip()) std::swap(own.y, own.sum);
    }
    const std::vector<float> addends = values_of(residual);
    for (std::size_t i = 0; i < sums_.size(); ++i)
      sums_[i] = detail::rounded(detail::rounded(sums_[i], dtype) + (has_residual ? addends[i] : 0), dtype);
    weights_ = has_weight ? values_of(weight) : std::vector(columns_, 1 - offset);
  }

  void run(World& world, int sm_limit = 0) const {
    const Rank& own = ranks_[world.rank()];
    Launch launch;
    launch.sm_limit = sm_limit;
    all_reduce_rms_norm(world, own.term.view(), {view_of(own.weight), epsilon, offset}, own.y.view(), own.sum.view(),
                        {view_of(own.residual)}, launch);
  }

  void check() const {
    for (const Rank& own : ranks_) {
      ASSERT_TRUE(values_of(own.sum) == sums_ && own.sum.gaps_are_intact());
      ASSERT_TRUE(bytes_of(own.y) == bytes_of(ranks_[0].y) && own.y.gaps_are_intact());
    }
    const std::vector<float> y = values_of(ranks_[0].y);
    const double in_16_bits = dtype_ == DType::bf16 ? 0x1.01p-8 : 0x1.01p-11;
    const double tolerance = dtype_ == DType::f32 ? 2e-6 : in_16_bits;
    for (std::size_t first = 0; first < y.size(); first += columns_) {
      double squares = 0;
      for (int i = 0; i < columns_; ++i) squares += std::pow(sums_[first + i], 2);
      const double root = std::sqrt(squares / static_cast<double>(columns_) + epsilon);
      for (int i = 0; i < columns_; ++i) {
        const double exact = sums_[first + i] / root * (weights_[i] + offset);
        ASSERT_NEAR(y[first + i], exact, tolerance * std::abs(exact) + 1e-7);
      }
    }
  }

  [[nodiscard]] bool gave_nan(int rank) const { return is_all_nan(ranks_[rank].y) && is_all_nan(ranks_[rank].sum); }

 private:
  static constexpr float epsilon = 0.25F;
  static constexpr float offset = 0.5F;

  struct Rank {
    Array term;
    Array y;
    Array sum;
    std::optional<Array> weight = {};
    std::optional<Array> residual = {};
  };

  DType dtype_;
  std::int64_t columns_;
  std::vector<float> sums_;
  std::vector<float> weights_;
  std::vector<Rank> ranks_;
};

TEST_P(AllReduceRmsNorm, EveryShapeIsRight) {
  Dice dice(1);
  for (const int ranks : {1, 2, 3}) {
    std::vector<NormTrial> trials;
    // The emulator's time grows with the packets times the threads that wait for one.
    const std::int64_t wide = ranks == 1 || !gpu_is_emulated() ? 4096 : 256;
    for (const Dims& sizes : {Dims{1, wide}, Dims{2, wide + 107}, Dims{2, 3, 64}, Dims{0, 8}, Dims{7, 1}, Dims{5, 131}})
      trials.emplace_back(dice, device(), ranks, dice.pick({DType::f16, DType::bf16, DType::f32}), sizes);
    const auto body = [&](World& world) {
      for (const NormTrial& trial : trials) trial.run(world, 2 + world.rank());
    };
    run_ranks(std::vector(ranks, device()), body, small_heap);
    for (const NormTrial& trial : trials) trial.check();
  }
}

TEST_P(AllReduceRmsNorm, TakesLargeMessagesAndManyRanks) {
  Dice dice(2);
  // Over 512 KiB / ranks, a message is summed first.
  for (const auto& [ranks, rows] : {std::pair{3, 43}, {3, 44}, {5, 1}}) {
    if (rows == 43 && device().is_cuda() && gpu_is_emulated()) continue;  // A full inbox takes it half a minute.
    const NormTrial trial(dice, device(), ranks, DType::f32, {rows, rows == 1 ? 200 : 1000});
    run_ranks(std::vector(ranks, device()), [&](World& world) { trial.run(world); }, small_heap);
    trial.check();
  }
}

TEST_P(AllReduceRmsNorm, FailsWithNaNIfARankDiffersOrIsMissing) {
  Dice dice(3);
  for (const bool is_missing : {false, true}) {
    const NormTrial usual(dice, device(), 2, DType::bf16, {2, 64});
    const NormTrial odd(dice, device(), 2, DType::bf16, {4, 32});
    const auto body = [&](World& world) {
      if (world.rank() == 0 || !is_missing) (world.rank() == 0 ? usual : odd).run(world);
    };
    const WorldOptions options{1U << 20U, std::chrono::milliseconds(is_missing ? 100 : 30'000)};
    EXPECT_TRUE(refuses([&] { run_ranks({device(), device()}, body, options); },
                        is_missing ? "for rank 1" : "differs from rank", ErrorKind::world_failed));
    EXPECT_TRUE(usual.gave_nan(0));
  }
}

TEST_P(AllReduceRmsNorm, NamesBadArguments) {
  const Array term(device(), DType::f16, {4, 8});
  const Array y(device(), DType::f16, {4, 8});
  const Array weight(device(), DType::f16, {7});
  const auto body = [&](World& world) {
    EXPECT_TRUE(refuses([&] { all_reduce_rms_norm(world, term.view(), {weight.view()}, y.view(), term.view()); },
                        "all_reduce_rms_norm: weight is [7], but must be [8]"));
    EXPECT_TRUE(refuses([&] { all_reduce_rms_norm(world, term.view(), {}, y.view(), y.view()); }, "sum overlaps y"));
  };
  run_ranks({device()}, body, small_heap);
}

}  // namespace
}  // namespace tileweft::test
