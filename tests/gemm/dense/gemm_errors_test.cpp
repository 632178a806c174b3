#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

/// A valid call, for a test to spoil in one way.
struct Call {
  Tensor a;
  Tensor b;
  Tensor d;
  GemmOptions options = {};
  Launch launch = {};
};

class GemmErrors : public OnEachDevice {
 protected:
  static void expect(const std::string& words, const std::function<void(Call&)>& spoil,
                     ErrorKind kind = ErrorKind::invalid_argument) {
    const Trial trial({.m = 6, .n = 10, .k = 17}, device());
    const PlacedGemm& placed = trial.ranks[0];
    Call call{placed.a.view(), placed.b.view(), placed.d.view()};
    spoil(call);
    EXPECT_TRUE(refuses([&] { gemm(call.a, call.b, call.d, call.options, call.launch); }, words, kind)) << words;
    EXPECT_TRUE(is_all_nan(placed.d)) << words;
  }
};

INSTANTIATE_TEST_SUITE_P(, GemmErrors, testing::Values(DeviceKind::cpu, DeviceKind::cuda), device_label);

TEST_P(GemmErrors, NameMismatchedShapes) {
  expect("gemm: a is [6, 17] and b is [10, 16]", [](Call& call) { call.b.sizes[1] = 16; });
  expect("d has 5 rows", [](Call& call) { call.d.sizes[0] = 5; });
  expect("d has 9 columns", [](Call& call) { call.d.sizes[1] = 9; });
  expect("a is [102], but must have 2 dimensions", [](Call& call) { call.a.sizes = {102}; });
  expect("a has 2 sizes but 1 strides", [](Call& call) { call.a.strides = {1}; });
  expect("must have sizes from 0 to", [](Call& call) { call.a.sizes[0] = -1; });
  expect("must have sizes from 0 to", [](Call& call) { call.a.sizes[0] = std::int64_t{1} << 40; });
  expect("reach past 2^48", [](Call& call) { call.a.strides[0] = std::numeric_limits<std::int64_t>::min(); });
  expect("batches must match",
         [](Call& call) { call.a = {call.a.data, call.a.dtype, device(), {2, 6, 17}, {0, 17, 1}}; });
  expect("c is [6, 17], but must have d's shape", [](Call& call) { call.options = {.beta = 1, .c = call.a}; });
  expect("bias is [6, 17], but must be [10]", [](Call& call) { call.options.bias = call.a; });
  expect("beta is 2, but there is no c", [](Call& call) { call.options.beta = 2; });
}

TEST_P(GemmErrors, NameMismatchedTypes) {
  expect(
      "b is f16, but must have a's type, bf16", [](Call& call) { call.b.dtype = DType::f16; }, ErrorKind::wrong_type);
  const auto as = [](DType operands, DType result) {
    return [=](Call& call) {
      call = {{call.a.data, operands, device(), {2, 4}},
              {call.b.data, operands, device(), {2, 4}},
              {call.d.data, result, device(), {2, 2}}};
    };
  };
  expect("a is i32", as(DType::i32, DType::i32), ErrorKind::wrong_type);
  expect("d is i32, but must hold floating-point numbers", as(DType::f16, DType::i32), ErrorKind::wrong_type);
  expect("d is i8", as(DType::i8, DType::i8), ErrorKind::wrong_type);
  if (device().is_cuda()) expect("set allow_tf32", as(DType::f32, DType::f32), ErrorKind::wrong_type);
  expect("takes no alpha", [&](Call& call) {
    as(DType::i8, DType::i32)(call);
    call.options.alpha = 2;
  });
  expect("takes no alpha, c, bias or activation", [&](Call& call) {
    as(DType::i8, DType::i32)(call);
    call.options.activation = Activation::relu;
  });
  expect("activation 99 is unknown", [](Call& call) { call.options.activation = std::bit_cast<Activation>('\x63'); });
  expect("K is 131072, but must be at most 131071", [&](Call& call) {
    as(DType::i8, DType::i32)(call);
    call.a.sizes = call.b.sizes = {2, 131072};
    call.a.strides = call.b.strides = {0, 0};
  });
}

TEST_P(GemmErrors, NameBadPointersAndDevices) {
  expect("b is on cuda:7, but a is on", [](Call& call) { call.b.device = Device::cuda(7); });
  expect("a is not empty, but its data is null", [](Call& call) { call.a.data = nullptr; });
  expect("not a multiple of its element size", [](Call& call) { call.a.data = static_cast<char*>(call.a.data) + 1; });
  expect("sm_limit is -1", [](Call& call) { call.launch.sm_limit = -1; });
  if (!device().is_cuda()) return;
  std::vector<std::uint16_t> host(102);
  expect("a does not point to memory of cuda:0", [&](Call& call) { call.a.data = host.data(); });
  const Array small(device(), DType::f16, {8});
  expect("the workspace has 16 bytes", [&](Call& call) {
    // Unaligned operands of f32 are always copied, however small.
    for (Tensor* operand : {&call.a, &call.b}) *operand = {operand->data, DType::f32, device(), {operand->sizes[0], 7}};
    call.options.allow_tf32 = true;
    call.launch.workspace = {small.view().data, 16};
  });
}

TEST_P(GemmErrors, NameOverlappingOutputs) {
  expect("d overlaps itself", [](Call& call) { call.d.strides[0] = 9; });
  expect("d overlaps b", [](Call& call) { call.d.data = call.b.data; });
  expect("the workspace overlaps a", [](Call& call) { call.launch.workspace = {call.a.data, 100}; });
  expect("c overlaps d", [](Call& call) {
    call.options = {.beta = 1, .c = ConstTensor(call.d.data, call.d.dtype, device(), {6, 10}, {1, 6})};
  });
}

}  // namespace
}  // namespace tileweft::test
