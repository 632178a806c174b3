#include "tileweft/grouped_gemm.hpp"

#include "gemm/grouped/steps.hpp"

namespace tileweft {
namespace detail::grouped {
namespace {

Matrix check_ends(Arguments& arguments, const ConstTensor& ends, std::int64_t groups) {
  const Matrix list = arguments.integers("ends", ends);
  if (list.columns != groups) arguments.reject("ends is {}, but there are {} groups", shape_text(ends.sizes), groups);
  return list;
}

Call check_gemm(const ConstTensor& a, const GroupWeights& b, const ConstTensor& ends, const Tensor& d,
                const GroupedGemmOptions& options, const Launch& launch) {
  Arguments arguments("grouped_gemm", a.device, "a");
  const Matrix rows = check_rows(arguments, "a", a);
  const Weights weights = check_weights(arguments, "b", b, "a", a.dtype);
  if (weights.inputs() != rows.columns)
    arguments.reject("b is {}, but must have a's {} columns as its inputs", shape_text(weights.sizes()), rows.columns);
  const GroupedProblem problem{.source = {rows},
                               .weights = weights,
                               .bias = check_bias(arguments, "bias", options.bias, weights, a.dtype),
                               .d = check_floats(arguments, "d", d, {rows.rows, weights.outputs()}, true)};
  const Matrix list_of_ends = check_ends(arguments, ends, weights.groups());
  require_few_tiles(arguments, weights.groups(), rows.rows, weights.outputs());
  return {arguments, launch, [=](Scratch& scratch) {
            if (problem.d.empty()) return;
            const Load load{static_cast<double>(rows.rows), weights.groups()};
            const int tile_rows = scratch.is_on_gpu() ? choose_tile_rows(load, weights, scratch.queue().tier()) : 0;
            const GroupList list = take_list(scratch, weights.groups(), rows.rows, tile_rows);
            list_groups(scratch, list_of_ends, rows.rows, list);
            multiply(scratch, problem, list, load);
          }};
}

Call check_wgrad(const ConstTensor& dy, const ConstTensor& x, const ConstTensor& ends, const Tensor& dw,
                 const Launch& launch) {
  Arguments arguments("grouped_gemm_wgrad", dy.device, "dy");
  const Matrix left = check_rows(arguments, "dy", dy);
  const Matrix list_of_ends = arguments.integers("ends", ends);
  const auto groups = static_cast<int>(list_of_ends.columns);
  const std::int64_t inputs = x.sizes.size() == 0 ? 0 : x.sizes[-1];
  const WgradProblem problem{left, check_floats(arguments, "x", x, {left.rows, inputs}, false, dy.dtype),
                             check_floats(arguments, "dw", dw, {groups, left.columns, inputs}, true)};
  require_few_tiles(arguments, groups, groups * left.columns, inputs);
  return {arguments, launch, [=](Scratch& scratch) {
            if (problem.dw.empty()) return;
            const GroupList list = take_list(scratch, groups, left.rows, 0);
            list_groups(scratch, list_of_ends, left.rows, list);
            multiply_along_rows(scratch, problem, list);
          }};
}

}  // namespace
}  // namespace detail::grouped

void grouped_gemm(const ConstTensor& a, const GroupWeights& b, const ConstTensor& ends, const Tensor& d,
                  const GroupedGemmOptions& options, const Launch& launch) {
  detail::grouped::check_gemm(a, b, ends, d, options, launch).run();
}

std::size_t grouped_gemm_workspace_bytes(const ConstTensor& a, const GroupWeights& b, const ConstTensor& ends,
                                         const Tensor& d, const GroupedGemmOptions& options) {
  return detail::grouped::check_gemm(a, b, ends, d, options, {}).workspace_bytes();
}

void grouped_gemm_wgrad(const ConstTensor& dy, const ConstTensor& x, const ConstTensor& ends, const Tensor& dw,
                        const Launch& launch) {
  detail::grouped::check_wgrad(dy, x, ends, dw, launch).run();
}

std::size_t grouped_gemm_wgrad_workspace_bytes(const ConstTensor& dy, const ConstTensor& x, const ConstTensor& ends,
                                               const Tensor& dw) {
  return detail::grouped::check_wgrad(dy, x, ends, dw, {}).workspace_bytes();
}

}  // namespace tileweft
