#include "quant/packing/packing.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/w4a16_trial.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_FROM_TIER(W4a16Errors, sm70);

TEST_P(W4a16Errors, BadCallsAreNamedAndWriteNothing) {
  const W4Trial trial({.m = 8, .n = 64, .k = 64}, {32, Zeros::symmetric, true}, device());
  const PackedWeight& weight = trial.placed.weight;
  const Tensor& x = trial.placed.x.view();
  const Tensor& y = trial.placed.y.view();
  const auto as = [](const Tensor& view, const Dims& sizes, const Dims& strides) {
    return Tensor(view.data, view.dtype, view.device, sizes, strides);
  };
  const auto call = [&](const ConstTensor& in, const Tensor& out, const GemmOptions& options = {}) {
    return [=, &weight] { w4a16_gemm(in, weight, out, options); };
  };
  EXPECT_TRUE(refuses(call(x.slice(1, {0, 60}), y), "x is [8, 60], but must be [..., M, 64]"));
  EXPECT_TRUE(refuses(call(as(x, {64}, {1}), y), "x is [64], but must be"));
  EXPECT_TRUE(refuses(call(x, y.slice(0, {0, 7})), "y is [7, 64], but must be [8, 64]"));
  EXPECT_TRUE(refuses(call(as(x, {2, 4, 64}, {1}), as(y, {2, 4, 64}, {256, 64, 1})), "x has 3 sizes but 1 strides"));
  EXPECT_TRUE(refuses(call(as(x, {2, 2, 2, 64}, {64, 256, 128, 1}), as(y, {2, 2, 2, 64}, {256, 128, 64, 1})),
                      "must be viewable as one"));
  EXPECT_TRUE(refuses(call(x, x), "y overlaps x"));
  EXPECT_TRUE(
      refuses(call(x, Tensor(weight.data().memory.get(), y.dtype, y.device, y.sizes)), "the weight overlaps y"));
  EXPECT_TRUE(refuses(call(x, y, {.beta = 1}), "there is no c"));
  EXPECT_TRUE(refuses(call(x, y, {.bias = x}), "one value for each column of y"));
  EXPECT_TRUE(refuses(call(Array(device(), DType::f32, x.sizes).view(), y), "x is f32", ErrorKind::wrong_type));
  const PackedWeight batch(random_weight({.n = 64, .k = 64, .batches = 3}, {}), device());
  EXPECT_TRUE(refuses([&] { w4a16_gemm(x, batch, y); }, "must be [3, 8, 64]"));
  EXPECT_TRUE(refuses([&] { w4a16_gemm(as(x, {2, 4, 64}, {256, 64, 1}), batch, y); }, "their batches must match"));
  if (device().is_cuda()) {
    EXPECT_TRUE(refuses([&] { w4a16_gemm(x, PackedWeight(weight.unpack(), Device::cpu()), y); },
                        "the weight is on cpu, but x is on cuda:0"));
    const Array small(device(), DType::f16, {8});
    EXPECT_TRUE(refuses([&] { trial.placed.run({nullptr, {small.view().data, 16}}); }, "the workspace has 16 bytes"));
  }
  EXPECT_TRUE(is_all_nan(trial.placed.y));
}

TEST_P(W4a16Errors, TheOldestTierNamesWhatItLacks) {
  if (!device().is_cuda() || gpu_tier() != Tier::sm70) GTEST_SKIP() << "it is for the tier sm70";
  const W4Trial trial({.m = 8, .n = 64, .k = 64}, WeightSpec{}, device());
  const Array x(device(), DType::bf16, {8, 64});
  const Tensor& y = trial.placed.y.view();
  const std::string needs = "this needs Ampere or later (sm_80)";
  EXPECT_TRUE(refuses([&] { w4a16_gemm(x.view(), trial.placed.weight, y); }, needs, ErrorKind::unsupported));
  EXPECT_TRUE(refuses([&] { gemm(x.view(), x.view(), y.slice(1, {0, 8})); }, needs, ErrorKind::unsupported));
  EXPECT_TRUE(refuses([&] { run_ranks({device()}, [](World& /*world*/) {}); }, needs, ErrorKind::unsupported));
  EXPECT_TRUE(is_all_nan(trial.placed.y));
}

TEST_P(W4a16Errors, AWeightInTheCallersMemoryIsChecked) {
  const QuantizedWeight weight = random_weight({.n = 8, .k = 64}, {});
  const detail::Memory memory = detail::allocate(device(), 1U << 16U);
  const PackedWeight packed(weight, device(), [&](std::size_t /*bytes*/) { return memory.get(); });
  const std::span bytes(memory.get(), packed.bytes());
  std::vector<std::int64_t> description = packed.description();
  EXPECT_EQ(PackedWeight::view(bytes, device(), description).unpack().data().codes, weight.data().codes);

  EXPECT_TRUE(
      refuses([&] { PackedWeight::view(bytes.first(100), device(), description); }, "the memory has 100 bytes"));
  EXPECT_TRUE(refuses([&] { PackedWeight::view(bytes, device(), {}); }, "not one that a packed weight gave"));
  ++description[2];
  EXPECT_TRUE(refuses([&] { PackedWeight::view(bytes, device(), description); }, "not one that a packed weight gave"));
  EXPECT_TRUE(
      refuses([&] { return PackedWeight(weight, device(), [&](std::size_t /*bytes*/) { return memory.get() + 4; }); },
              "a multiple of 16"));

  detail::quant::WeightData huge = random_weight({.n = 8, .k = 64}, {.scale_dtype = DType::bf16}).data();
  huge.scales[3] = -131072;
  EXPECT_TRUE(refuses(
      [&] { return PackedWeight(QuantizedWeight(std::make_shared<const detail::quant::WeightData>(huge)), device()); },
      "a scale is -131072"));
}

}  // namespace
}  // namespace tileweft::test
