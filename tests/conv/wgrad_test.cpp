#include <gmock/gmock.h>

#include <set>

#include "conv/plan.hpp"
#include "runtime/text.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"
#include "tools/harness/conv/wgrad_data.hpp"

namespace tileweft::test {
namespace {

using namespace detail;
using namespace detail::conv;

TILEWEFT_SUITE_ON_EACH_DEVICE(Wgrad);
using WgradKernels = OnGpu;

testing::AssertionResult is_right(const WgradData& host, const WgradData& placed) {
  placed.dw.copy_to(host.dw.view());
  const Verdict verdict =
      verify(host, {.eps = host.spec.values == Values::integers ? std::optional(0.0) : std::nullopt});
  if (verdict.passed() && placed.dw.gaps_are_intact()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << shape_text(host.spec.x) << " to " << shape_text(host.spec.dw) << ": "
                                     << (verdict.passed() ? "memory outside dw was written" : verdict.text());
}

testing::AssertionResult runs_right(const WgradSpec& spec, Device device, Storage inputs = {}, Storage outputs = {},
                                    int sm_limit = 0) {
  const WgradData host(spec);
  const WgradData placed(host, device, inputs, outputs);
  const std::size_t bytes = placed.workspace_bytes();
  const Memory workspace = allocate(device, bytes);
  placed.run({nullptr, {workspace.get(), bytes}, sm_limit});
  return is_right(host, placed);
}

WgradSpec any_spec(Dice& dice) {
  const auto pair = [&](int least, int most) {
    return HeightWidth{dice.between(least, most), dice.between(least, most)};
  };
  const int groups = dice.pick({1, 1, 1, 2, 3, 20});
  const int channels = groups == 20 ? dice.pick({1, 4}) : dice.pick({1, 3, 8, 24, 64, 70});
  const int filters = groups == 20 ? dice.pick({1, 2, 4}) : dice.pick({1, 5, 16, 64, 136});
  const HeightWidth taps = pair(1, 3);
  const WgradOptions options{.stride = dice.between(0, 9) == 0 ? pair(1, 12) : pair(1, 2),
                             .padding = pair(0, 2),
                             .padding_after = pair(0, 3),
                             .dilation = pair(1, 2),
                             .groups = groups,
                             .alpha = dice.pick({1.0F, -0.5F}),
                             .beta = dice.pick({0.0F, 2.0F}),
                             .split_k_slices = dice.pick({0, 0, 1, 3, 1000})};
  return {.x = {dice.between(0, 3), dice.between(5, 12), dice.between(5, 12), std::int64_t{groups} * channels},
          .dw = {std::int64_t{groups} * filters, taps.height, taps.width, channels},
          .options = options,
          .dtype = dice.pick({DType::f16, DType::bf16}),
          .out_dtype = dice.pick({DType::f16, DType::bf16, DType::f32}),
          .values = dice.pick({Values::normal, Values::integers}),
          .seed = static_cast<std::uint64_t>(dice.between(0, 1 << 30))};
}

TEST_P(Wgrad, IsRightForAnyGeometryAndLayout) {
  for (int seed = 0; seed < (gpu_is_emulated() || !device().is_cuda() ? 100 : 500); ++seed) {
    Dice dice(seed);
    const auto storage = [&] {
      const Storage any = dice.storage();
      return dice.pick({Storage{}, Storage{}, Storage{Layout::heads_outside}, any, any});
    };
    const WgradSpec spec = any_spec(dice);
    const Storage inputs = storage();
    const Storage outputs = storage();
    ASSERT_TRUE(runs_right(spec, device(), inputs, outputs, dice.pick({0, 0, 1, 5}))) << "seed " << seed;
  }
}

TEST_P(Wgrad, TakesStemsPatchesAndWhatTmaCannotWalk) {
  EXPECT_TRUE(runs_right({{2, 30, 30, 3}, {64, 7, 7, 3}, {.stride = {2, 2}, .padding = {3, 3}}}, device()));
  EXPECT_TRUE(runs_right({{2, 42, 28, 3}, {40, 14, 14, 3}, {.stride = {14, 14}}}, device()));
  EXPECT_TRUE(runs_right({{1, 3, 300, 16}, {8, 1, 2, 16}, {.dilation = {1, 280}}}, device()));
  EXPECT_TRUE(runs_right({{1, 2, 2, 16}, {8, 2, 1, 16}, {.stride = {8, 1}, .padding = {140, 0}}}, device()));
  EXPECT_TRUE(runs_right({{2, 9, 9, 136}, {136, 3, 3, 1}, {.padding = {1, 1}, .groups = 136}}, device()));
  EXPECT_TRUE(runs_right({{2, 9, 9, 136}, {136, 3, 3, 1}, {.stride = {2, 2}, .groups = 136}}, device()));
  EXPECT_TRUE(runs_right({{1, 20, 20, 136}, {136, 2, 2, 1}, {.stride = {9, 9}, .groups = 136}}, device()));
}

TEST_P(Wgrad, PointwiseLayersAreRightInAnyLayout) {
  for (int seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    const int channels = dice.pick({8, 64, 72, 200});
    const WgradSpec spec{{dice.between(1, 40), dice.between(1, 3), dice.between(1, 3), channels},
                         {dice.pick({8, 136}), 1, 1, channels},
                         {.split_k_slices = dice.between(0, 5)}};
    const Storage inputs = dice.pick({Storage{}, Storage{.line_padding = 8}, Storage{Layout::heads_outside}});
    ASSERT_TRUE(runs_right(spec, device(), inputs, dice.storage())) << "seed " << seed;
  }
}

TEST_F(WgradKernels, APointwiseLayerInNchwIsNotTransposed) {
  for (const int images : {1, 5}) {
    const WgradData host({{images, 12, 14, 40}, {36, 1, 1, 40}, {.alpha = 2, .beta = images == 1 ? 0.0F : 3.0F}});
    const WgradData placed(host, gpu, {}, {.margin = images});
    const auto as_nchw = [](const Array& nhwc) {
      const auto [n, h, w, c] =
          std::array{nhwc.view().sizes[0], nhwc.view().sizes[1], nhwc.view().sizes[2], nhwc.view().sizes[3]};
      const Array planes =
          Array::copy_of({nhwc.view().data, nhwc.view().dtype, Device::cpu(), {n, c, h * w}, {h * w * c, 1, c}}, gpu,
                         nhwc.view().dtype);
      return std::pair(
          planes, ConstTensor(planes.view().data, planes.view().dtype, gpu, {n, h, w, c}, {c * h * w, w, 1, h * w}));
    };
    const auto [x_memory, x] = as_nchw(host.x);
    const auto [dy_memory, dy] = as_nchw(host.dy);
    EXPECT_LT(conv2d_wgrad_workspace_bytes(x, dy, placed.dw.view(), placed.options()), x_memory.bytes());
    conv2d_wgrad(x, dy, placed.dw.view(), placed.options());
    EXPECT_TRUE(is_right(host, placed));
  }
}

TEST_F(WgradKernels, ASmallPointwiseLayerIsOneDenseProduct) {
  int dense = 0;
  for (int seed = 0; seed < 6; ++seed) {
    Dice dice(seed);
    const int channels = 8 * dice.between(5, 32);
    const WgradSpec spec{{dice.between(2, 9), 13, 15, channels},
                         {8 * dice.between(5, 16), 1, 1, channels},
                         {.alpha = 2, .beta = dice.pick({0.0F, 3.0F})}};
    ASSERT_TRUE(runs_right(spec, gpu, {}, {.margin = 8}, dice.pick({0, 2}))) << "seed " << seed;
    const WgradData placed(WgradData(spec), gpu);
    const auto [kernel, slices] =
        wgrad_kernel_for(placed.x.view(), placed.dy.view(), placed.dw.view(), placed.options());
    dense += kernel.starts_with("split_gemm") ? 1 : 0;
  }
  EXPECT_EQ(dense > 0, gpu_tier() == Tier::sm90);
}

WgradSpec depthwise_spec(Dice& dice) {
  const int channels = dice.pick({8, 24, 120, 136, 200});
  const HeightWidth taps{dice.pick({1, 3, 7, 16}), dice.between(1, 7)};
  const WgradOptions options{.stride = {dice.between(1, 2), 1},
                             .padding = {dice.between(0, 3), dice.between(0, 9)},
                             .padding_after = {{dice.between(0, 3), dice.between(0, 3)}},
                             .dilation = {taps.height == 3 ? dice.between(1, 2) : 1, 1},
                             .groups = channels,
                             .alpha = dice.pick({1.0F, -0.5F}),
                             .beta = dice.pick({0.0F, 2.0F}),
                             .split_k_slices = dice.pick({0, 0, 1, 3, 1000})};
  return {.x = {dice.between(1, 3), taps.height + dice.between(2, 9), taps.width + dice.between(0, 15), channels},
          .dw = {channels, taps.height, taps.width, 1},
          .options = options,
          .dtype = dice.pick({DType::f16, DType::bf16}),
          .out_dtype = dice.pick({DType::f16, DType::bf16, DType::f32}),
          .values = dice.pick({Values::normal, Values::integers}),
          .seed = static_cast<std::uint64_t>(dice.between(0, 1 << 30))};
}

TEST_F(WgradKernels, EveryDepthwiseFormIsRight) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < (gpu_is_emulated() ? 40 : 400); ++seed) {
    Dice dice(seed);
    const WgradSpec spec = depthwise_spec(dice);
    const Storage inputs = dice.pick({Storage{}, Storage{.line_padding = 8}, dice.storage()});
    const Storage outputs = dice.pick({Storage{}, Storage{}, dice.storage()});
    const WgradData placed(WgradData(spec), gpu, inputs, outputs);
    kernels.insert(wgrad_kernel_for(placed.x.view(), placed.dy.view(), placed.dw.view(), placed.options()).first);
    ASSERT_TRUE(runs_right(spec, gpu, inputs, outputs, dice.pick({0, 0, 1, 5}))) << "seed " << seed;
  }
  for (const DepthwiseForm& form : depthwise_forms)
    EXPECT_THAT(kernels, testing::IsSupersetOf({form.kernel(DType::f16), form.kernel(DType::bf16)}));
}

TEST_P(Wgrad, IsRightWhenDyWalksTheRowsOfTheFilter) {
  for (const int slices : {1, 3}) {
    EXPECT_TRUE(runs_right({{2, 9, 8, 64}, {64, 3, 3, 64}, {.padding = {1, 1}, .split_k_slices = slices}}, device()));
    const WgradOptions uneven{.stride = {1, 2},
                              .padding = {6, 0},
                              .padding_after = {{1, 1}},
                              .dilation = {3, 1},
                              .beta = 1,
                              .split_k_slices = slices};
    EXPECT_TRUE(runs_right({{2, 17, 7, 72}, {40, 4, 2, 72}, uneven}, device()));
  }
}

std::vector<float> gradient_of(Device device, std::vector<float> x_values, const Dims& x_sizes, const Dims& x_strides,
                               std::int64_t side) {
  const auto placed = [&](std::vector<float> values) {
    return Array::copy_of({values.data(), DType::f32, Device::cpu(), {std::ssize(values)}}, device, DType::f16);
  };
  const Array x = placed(std::move(x_values));
  const Array one = placed({1});
  const Array dw(device, DType::f32, {1, 3, 3, x_sizes[3]});
  dw.poison();
  // Neither a c of NaN under a beta of 0, nor an expanded dy, may matter.
  conv2d_wgrad({x.view().data, DType::f16, device, x_sizes, x_strides},
               {one.view().data, DType::f16, device, {1, side, side, 1}, {0, 0, 0, 0}}, dw.view(),
               {.padding = {1, 1}, .c = dw.view()});
  return values_of(dw);
}

TEST_P(Wgrad, GivesKnownResults) {
  std::vector<float> centre(72);
  for (int i = 0; i < 8; ++i) centre[32 + i] = static_cast<float>(i + 1);
  EXPECT_EQ(gradient_of(device(), {1, 2, 3, 4, 5, 6, 7, 8}, {1, 1, 1, 8}, {7, 3, 5, 1}, 1), centre);
  std::vector<float> counts;
  for (const float count : {9.0F, 12.0F, 9.0F, 12.0F, 16.0F, 12.0F, 9.0F, 12.0F, 9.0F})
    counts.insert(counts.end(), 3, count);
  EXPECT_EQ(gradient_of(device(), std::vector(48, 1.0F), {1, 4, 4, 3}, {48, 12, 3, 1}, 4), counts);
}

TEST_P(Wgrad, EveryRunGivesTheSameBits) {
  const bool is_quick = device().is_cuda() && !gpu_is_emulated();
  const WgradData host({.x = {is_quick ? 34 : 2, 28, 28, 64}, .dw = {64, 3, 3, 64}, .out_dtype = DType::f32});
  const WgradData placed(host, device());
  std::set<std::string> results;
  for (int run = 0; run < (is_quick ? 100 : 2); ++run) {
    placed.dw.poison();
    placed.run();
    results.insert(bytes_of(placed.dw));
  }
  EXPECT_EQ(results.size(), 1);
  EXPECT_TRUE(is_right(host, placed));
}

TEST_P(Wgrad, BadInputIsNamedAndNothingIsWritten) {
  const WgradData data(WgradData({{2, 5, 5, 8}, {4, 3, 3, 8}}), device());
  const Tensor& x = data.x.view();
  const Tensor& dy = data.dy.view();
  const Tensor& dw = data.dw.view();
  const auto with = [&](const WgradOptions& options) { return [=] { conv2d_wgrad(x, dy, dw, options); }; };
  EXPECT_TRUE(
      refuses(with({.dilation = {1, 3}}), "the filter spans a width of 7, which is more than the padded input's 5"));
  EXPECT_TRUE(refuses(with({.padding = {1, 0}}), "dy is [2, 3, 3, 4], but must be [2, 5, 3, 4]"));
  EXPECT_TRUE(refuses(with({.groups = 3}), "groups is 3"));
  EXPECT_TRUE(refuses(with({.groups = 2}), "must end in 4"));
  EXPECT_TRUE(refuses(with({.stride = {0, 1}}), "the stride along the height is 0"));
  EXPECT_TRUE(refuses(with({.padding = {0, -1}}), "the padding along the width is -1"));
  EXPECT_TRUE(refuses(with({.beta = 1}), "there is no c"));
  EXPECT_TRUE(refuses(with({.c = x}), "must have dw's shape"));
  EXPECT_TRUE(refuses(with({.split_k_slices = -1}), "split_k_slices is -1"));
  EXPECT_TRUE(refuses([&] { conv2d_wgrad(x.slice(1, {0, 0}), dy, dw); }, "with positive sizes"));
  EXPECT_TRUE(refuses([&] { conv2d_wgrad(x, dy, {x.data, x.dtype, x.device, dw.sizes}); }, "dw overlaps x"));
  EXPECT_TRUE(refuses([&] { conv2d_wgrad(x, {dy.data, DType::f16, dy.device, dy.sizes}, dw); }, "must have x's type",
                      ErrorKind::wrong_type));
  EXPECT_TRUE(is_all_nan(data.dw));
}

WgradProblem problem_of(const WgradData& data) {
  Arguments arguments("test", data.x.view().device, "x");
  return check_wgrad(arguments, data.x.view(), data.dy.view(), data.dw.view(), data.options());
}

/// Returns the kernel's name.
std::string run_choice(const WgradData& data, const WgradChoice& choice, int sms) {
  const WgradProblem problem = problem_of(data);
  const Device gpu = data.x.view().device;
  const Queue queue{gpu, nullptr, processor_count(gpu)};
  WorkspaceLayout layout;
  const WgradPlan plan = plan_wgrad(problem, choice, sms, gpu_tier(), layout);
  data.dw.poison();
  run_wgrad(queue, plan, problem, claim_workspace("test", layout, {}, queue).get());
  return plan.kernel;
}

TEST_F(WgradKernels, EveryChoiceIsRight) {
  std::set<std::string> kernels;
  for (const auto& [dtype, is_pointwise] : {std::pair(DType::f16, false), {DType::bf16, false}, {DType::bf16, true}}) {
    const int padding = is_pointwise ? 0 : 1;
    const WgradData host({{3, 9, 8, is_pointwise ? 328 : 64},
                          is_pointwise ? Dims{200, 1, 1, 328} : Dims{200, 2, 3, 64},
                          {.padding = {padding, padding}, .beta = 1, .split_k_slices = dtype == DType::f16 ? 1 : 2},
                          dtype,
                          DType::f32,
                          Values::integers});
    const WgradData placed(host, gpu);
    for (const WgradChoice& choice : wgrad_choices(shape_of(problem_of(placed), 4, gpu_tier()), model_of(gpu.index))) {
      kernels.insert(run_choice(placed, choice, 4));
      ASSERT_TRUE(is_right(host, placed)) << choice.text();
    }
  }
  EXPECT_EQ(kernels.size(), 2 * (gpu_tier() == Tier::sm90 ? wgrad_forms.size() + short_wgrad_forms.size()
                                                          : portable_wgrad_forms.size()));
}

TEST_F(WgradKernels, SpareClustersShareAShortLastSlice) {
  const WgradData host({{5, 20, 20, 192}, {128, 1, 1, 192}, {}, DType::bf16, DType::f32, Values::integers});
  const WgradData placed(host, gpu);
  const WgradProblem problem = problem_of(placed);
  for (const auto& [slices, sms] : {std::pair(2, 4), {2, 5}, {3, 8}}) {
    const WgradChoice choice{{64}, false, slices};
    const auto schedule = schedule_of(choice, shape_of(problem, sms, gpu_tier()));
    EXPECT_EQ(schedule.long_items, 3 * (slices - 1));
    EXPECT_LT(schedule.k_steps, schedule.long_steps);
    run_choice(placed, choice, sms);
    EXPECT_TRUE(is_right(host, placed)) << sms;
  }
}

TEST(WgradPlans, PartialSumsStayWithin32MiBWhateverTheShapeOfDw) {
  const GpuModel h100{.clusters = {0, 132, 66}, .memory_bytes_per_second = 3352e9};
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const auto size = [&](int most_log2) { return dice.between(1, 1 << dice.between(0, most_log2)); };
    const WgradShape shape{size(6), size(14), size(17), size(20), seed % 2 == 0, 1 << 20, 0, dice.pick({132, 132, 7})};
    ASSERT_LT(padded_bytes(partials_of(choose_wgrad(shape, h100), shape)), 32U << 20U) << "seed " << seed;
  }
}

TEST(WgradVerification, RejectsZerosAndADroppedSliceOfALongSum) {
  const WgradData host({.x = {408, 56, 56, 1}, .dw = {8, 1, 1, 1}, .out_dtype = DType::f32});
  conv2d_wgrad(host.x.view(), host.dy.view(), host.dw.view());
  EXPECT_TRUE(verify(host).passed());
  const Array shortened = Array::copy_of(host.x.view(), Device::cpu(), DType::bf16);
  std::fill_n(static_cast<std::uint16_t*>(shortened.view().data), 408 * 56 * 56 / 132, 0);
  conv2d_wgrad(shortened.view(), host.dy.view(), host.dw.view());
  EXPECT_FALSE(verify(host).passed());
  conv2d_wgrad(host.x.view(), host.dy.view(), host.dw.view(), {.alpha = 0});
  EXPECT_FALSE(verify(host).passed());
}

}  // namespace
}  // namespace tileweft::test
