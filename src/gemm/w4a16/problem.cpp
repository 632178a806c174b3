#include "gemm/w4a16/problem.hpp"

#include <algorithm>
#include <optional>

#include "runtime/args/addends.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The same elements, with all but the last `kept` dimensions viewed as one, if the strides allow.
template <class View>
std::optional<View> merged(const View& view, int kept) {
  if (view.strides.size() != view.sizes.size()) return std::nullopt;
  std::uint64_t size = 1;  // Unsigned, so that absurd strides reach the check that refuses them.
  std::int64_t stride = 0;
  const bool is_empty = std::ranges::find(view.sizes, 0) != view.sizes.end();
  for (int dim = view.sizes.size() - kept - 1; dim >= 0; --dim) {
    if (size == 1) stride = view.strides[dim];
    if (!is_empty && view.sizes[dim] != 1 && view.strides[dim] != static_cast<std::int64_t>(size * stride))
      return std::nullopt;
    size *= view.sizes[dim];
  }
  const auto dims = [&](std::int64_t first, const Dims& rest) {
    return kept == 1 ? Dims{first, rest[-1]} : Dims{first, rest[-2], rest[-1]};
  };
  return View(view.data, view.dtype, view.device, dims(static_cast<std::int64_t>(size), view.sizes),
              dims(stride, view.strides));
}

/// Merges the leading dimensions of x, y and c, or changes nothing and returns false.
bool merge(ConstTensor& x, Tensor& y, std::optional<ConstTensor>& c, int kept) {
  const bool c_is_whole = c && c->sizes == y.sizes;
  const std::optional new_x = merged(x, kept);
  const std::optional new_y = merged(y, kept);
  const std::optional new_c = c_is_whole ? merged(*c, kept) : c;
  if (!new_x || !new_y || (c && !new_c) || (c && !c_is_whole && kept == 1)) return false;
  x = *new_x;
  y = *new_y;
  c = new_c;
  return true;
}

void check_shapes(const Arguments& arguments, const Dims& x, const quant::PackedLayout& weight, const Dims& y,
                  Gating gating) {
  require_sizes(arguments.operation(), "x", x);
  if (x.size() < 2 || x[-1] != weight.k) {
    arguments.reject("x is {}, but must be [..., M, {}] for a weight of {}", shape_text(x), weight.k,
                     shape_text(weight.sizes()));
  }
  if (weight.batched && (x.size() > 3 || (x.size() == 3 && x[0] != weight.batches && x[0] != 1))) {
    arguments.reject("x is {} and the weight is {}, but their batches must match", shape_text(x),
                     shape_text(weight.sizes()));
  }
  Dims expected = weight.batched ? Dims{weight.batches, x[-2], 0} : x;
  expected[-1] = result_columns(arguments, gating, weight.n);
  if (y != expected) arguments.reject("y is {}, but must be {}", shape_text(y), shape_text(expected));
  require_sizes(arguments.operation(), "y", y);
}

}  // namespace

W4Problem check_w4a16(Arguments& arguments, ConstTensor x, const PackedWeight& weight, Tensor y, GemmOptions options) {
  const quant::PackedData& packed = weight.data();
  if (packed.layout.weight_tile.is_e2m1)
    arguments.reject(ErrorKind::unsupported, "the weight is in e2m1, which only the grouped GEMM and experts take");
  check_shapes(arguments, x.sizes, packed.layout, y.sizes, options.gating);
  if (!packed.layout.batched && x.sizes.size() > 2 && !merge(x, y, options.c, 1) && x.sizes.size() > 3 &&
      !merge(x, y, options.c, 2)) {
    arguments.reject(
        "x has strides {} and y {}, but in each of them, and in c, the dimensions before M must be viewable as one",
        shape_text(x.strides), shape_text(y.strides));
  }
  W4Problem problem{.x = arguments.input("x", x),
                    .weight = packed.layout,
                    .packed = packed.memory.get(),
                    .alpha = options.alpha,
                    .output = check_output(arguments, "y", y, options),
                    .activation = options.activation};
  if (x.dtype == DType::f32) arguments.reject(ErrorKind::wrong_type, "x is f32, but must be f16 or bf16");
  problem.fusions = check_fusions(arguments, options, problem.x, problem.y());
  arguments.bytes("the weight", {packed.memory.get(), packed.layout.bytes()}, packed.device);
  const std::int64_t tiles = ceil_div(problem.y().rows, 8) * packed.layout.lines();
  if (!problem.y().empty() && tiles > (std::int64_t{1} << 30) / problem.y().batches) {
    arguments.reject("y is {}, but must have at most 2^30 tiles of 8 x 128", shape_text(y.sizes));
  }
  return problem;
}

}  // namespace tileweft::detail::w4a16
