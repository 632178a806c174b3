#include <set>

#include "gemm/dense/plan.hpp"
#include "gemm/w4a16/plan.hpp"
#include "tests/support/closeness.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/w4a16_trial.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(GemmFusions);
TILEWEFT_SUITE_FROM_TIER(W4a16Fusions, sm70);

/// A product with random fusions. Its definition takes the steps one by one, with the plain GEMM on the CPU.
class FusedTrial {
 public:
  /// `data` has N columns in its bias and its c, whether or not it is gated. With `any_layout`, few calls are fused.
  FusedTrial(Dice& dice, Device device, const GemmData& data, Gating gating, bool any_layout)
      : data_(data),
        norm_(dice, device, any_layout && dice.flip() ? DType::f32 : data.spec.dtype, data.spec.k),
        x(copy_on(device, data.a.view(), any_layout ? dice.storage() : Storage{})),
        y(poisoned(device, data.spec.out_dtype,
                   data.spec.sizes(data.spec.m, data.spec.n / (gating == Gating::none ? 1 : 2)),
                   any_layout ? dice.storage() : Storage{.line_padding = dice.pick({0, 1, 8}), .margin = 64})),
        options{.alpha = data.spec.alpha,
                .activation = dice.pick({Activation::none, Activation::silu}),
                .gating = gating,
                .norm = dice.flip() ? std::optional(norm_.norm) : std::nullopt,
                .constant_weight = dice.between(0, 3) > 0} {
    if (data.bias) options.bias = bias_.emplace(copy_on(device, data.bias->view())).view();
    if (!data.c || gating != Gating::none) return;
    options.c = c_.emplace(copy_on(device, data.c->view())).view();
    options.beta = data.spec.beta;
  }

  [[nodiscard]] testing::AssertionResult is_right() const {
    const GemmSpec& spec = data_.spec;
    Array input = data_.a;
    if (options.norm) {
      const std::vector<double> exact = norm_.of(values_of(input));
      const std::vector<float> normed(exact.begin(), exact.end());
      input = Array::copy_of({normed.data(), DType::f32, Device::cpu(), input.view().sizes}, Device::cpu(), spec.dtype);
    }
    const Array product(Device::cpu(), DType::f32, spec.sizes(spec.m, spec.n));
    gemm(input.view(), data_.b.view(), product.view(),
         {spec.alpha, options.beta, c_ ? view_of(data_.c) : std::nullopt, view_of(data_.bias)});
    const std::vector<float> sums = values_of(product);
    const std::size_t columns = y.view().sizes[-1];
    std::vector<double> expected(static_cast<std::size_t>(element_count(y.view().sizes)));
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const std::size_t gated = options.gating == Gating::halves ? i + i / columns * columns : 2 * i;
      const std::size_t gate = options.gating == Gating::none ? i : gated;
      expected[i] =
          options.activation == Activation::silu ? sums[gate] / (1 + std::exp(-double{sums[gate]})) : sums[gate];
      if (options.gating != Gating::none) expected[i] *= sums[gate + (options.gating == Gating::halves ? columns : 1)];
    }
    // A few normed inputs may round the other way, and 4-bit weights may not be rounded at all.
    return is_near(y, expected, rounding_share(spec.out_dtype) + 3 * rounding_share(spec.dtype));
  }

 private:
  const GemmData& data_;
  NormTrial norm_;
  std::optional<Array> bias_;
  std::optional<Array> c_;

 public:
  Array x;
  Array y;
  GemmOptions options;
};

Gating any_gating(Dice& dice) { return dice.pick({Gating::none, Gating::halves, Gating::interleaved}); }

/// Odd seeds draw what no kernel fuses, and even ones mostly a few tokens.
GemmSpec fused_spec(Dice& dice, int seed, Gating gating) {
  GemmSpec spec = dice.gemm_spec(150, 300);
  spec.values = Values::normal;
  spec.activation = Activation::none;
  if (seed % 2 == 0) {
    spec.batches = std::nullopt;
    spec.m = seed % 8 == 0 ? dice.between(9, 140) : dice.between(1, 8);
    spec.k = 32 * (seed % 8 == 0 ? dice.between(1, 6) : dice.pick({1, 5, 32, 33, 70}));
    spec.n = dice.between(1, 330);
    spec.bias = spec.bias && gating == Gating::none;
  }
  spec.alpha = 1 / std::sqrt(static_cast<float>(spec.k + 1));
  spec.n += gating == Gating::none ? 0 : spec.n % 2;
  return spec;
}

/// Returns the kernel that multiplied.
std::string check_dense(Dice& dice, Device device, const GemmSpec& spec, Gating gating, bool any_layout, int sm_limit) {
  const GemmData data(spec);
  const FusedTrial trial(dice, device, data, gating, any_layout);
  const Array b = copy_on(device, data.b.view(), any_layout ? dice.storage() : Storage{});
  const std::size_t bytes = gemm_workspace_bytes(trial.x.view(), b.view(), trial.y.view(), trial.options);
  const Array workspace = poisoned(device, DType::f16, {static_cast<std::int64_t>(bytes / 2)}, {.margin = 13});
  gemm(trial.x.view(), b.view(), trial.y.view(), trial.options, {nullptr, {workspace.view().data, bytes}, sm_limit});
  std::string kernel = detail::dense::gemm_kernel_for(trial.x.view(), b.view(), trial.y.view(), trial.options);
  EXPECT_TRUE(trial.is_right()) << kernel;
  EXPECT_TRUE(workspace.gaps_are_intact()) << kernel;
  return kernel;
}

TEST_P(GemmFusions, EveryMixIsRight) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 64; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Gating gating = any_gating(dice);
    kernels.insert(
        check_dense(dice, device(), fused_spec(dice, seed, gating), gating, seed % 2 == 1, dice.pick({0, 2, 3})));
  }
  for (const char* const gemv : {"gemv_sm90_f16", "gemv_sm90_bf16", "norm_gemv_sm90_f16", "norm_gemv_sm90_bf16"})
    EXPECT_EQ(kernels.contains(gemv), device().is_cuda() && gpu_tier() == Tier::sm90);
}

using GatedTiles = OnGpuFrom<Tier::sm90>;

TEST_F(GatedTiles, AreRightInEveryWidth) {
  const int sms = detail::processor_count(gpu);
  std::set<std::string> kernels;
  Dice dice(0);
  for (const auto& [m, k] : {std::pair{61, 200}, {125, 200}, {253, 200}, {509, 200}, {29, 4000}}) {
    for (int width = 16; width <= 256; width += 16) {
      for (const DType dtype : {DType::f16, DType::bf16}) {
        const GemmSpec spec{.m = m, .n = width * sms - 16, .k = k, .dtype = dtype, .out_dtype = dtype, .alpha = 0.1F};
        const std::array operands{Array(gpu, dtype, {m, spec.k}), Array(gpu, dtype, {spec.n, spec.k}),
                                  Array(gpu, dtype, {m, spec.n / 2})};
        const Gating gating = dice.pick({Gating::halves, Gating::interleaved});
        const std::string kernel = detail::dense::gemm_kernel_for(operands[0].view(), operands[1].view(),
                                                                  operands[2].view(), {.gating = gating});
        if (kernel.starts_with("gated_gemm") && !kernels.contains(kernel))
          kernels.insert(check_dense(dice, gpu, spec, gating, false, 0));
      }
    }
  }
  for (const auto& [name, kernel] : detail::all_kernels())
    EXPECT_EQ(kernels.contains(name), name.starts_with("gated_gemm")) << name;
  check_dense(dice, gpu, {.m = 500, .n = 1040, .k = 330, .batches = std::nullopt, .alpha = 0.1F}, Gating::halves, false,
              2);
}

TEST_P(W4a16Fusions, EveryMixIsRight) {
  int fused_norms = 0;
  for (int seed = 0; seed < 48; ++seed) {
    Dice dice(seed);
    const Gating gating = seed % 4 == 0 ? Gating::interleaved : any_gating(dice);
    const GemmSpec spec = runnable(fused_spec(dice, seed, gating));
    const QuantizedWeight weight = random_weight(spec, any_weight_spec(dice));
    const GemmData data = defining_gemm(spec, weight);
    const FusedTrial trial(dice, device(), data, gating, seed % 2 == 1);
    const PackedWeight packed(weight, device());
    w4a16_gemm(trial.x.view(), packed, trial.y.view(), trial.options, {nullptr, {}, dice.pick({0, 2})});
    ASSERT_TRUE(trial.is_right()) << "seed " << seed;
    if (trial.options.norm && spec.m * spec.n * spec.k > 0 &&
        w4a16_gemm_workspace_bytes(trial.x.view(), packed, trial.y.view(), trial.options) == 0)
      ++fused_norms;
  }
  EXPECT_EQ(fused_norms > 0, device().is_cuda() && gpu_tier() == Tier::sm90);
}

TEST_P(GemmFusions, RefuseWhatTheyCannotTake) {
  const Array a(device(), DType::f16, {2, 8});
  const Array bytes(device(), DType::i8, {2, 8});
  const Array d(device(), DType::f32, {2, 2});
  EXPECT_TRUE(refuses([&] { gemm(a.view(), a.view(), d.view(), {.gating = Gating::halves}); },
                      "one for every two of b's 2 rows"));
  EXPECT_TRUE(refuses([&] { gemm(a.view(), a.view(), d.view(), {.gating = Gating{7}}); }, "gating 7 is unknown"));
  EXPECT_TRUE(refuses([&] { gemm(bytes.view(), bytes.view(), d.view(), {.norm = RmsNorm{}}); },
                      "i8, which take no norm", ErrorKind::wrong_type));
}

}  // namespace
}  // namespace tileweft::test
