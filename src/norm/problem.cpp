#include <cmath>

#include "norm/rms_norm.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail {

NormSetting check_norm(Arguments& arguments, std::string_view weight_name, const RmsNorm& norm, std::int64_t columns) {
  if (!std::isfinite(norm.epsilon) || norm.epsilon < 0)
    arguments.reject("the norm's epsilon is {}, but must be finite and not negative", norm.epsilon);
  if (!std::isfinite(norm.weight_offset))
    arguments.reject("the norm's weight_offset is {}, but must be finite", norm.weight_offset);
  NormSetting setting{.weight = {},
                      .epsilon = norm.epsilon,
                      .per_column = 1.0F / static_cast<float>(std::max<std::int64_t>(columns, 1))};
  if (!norm.weight) return setting;
  if (norm.weight->sizes != Dims{columns}) {
    arguments.reject("{} is {}, but must be [{}], one value for each column", weight_name,
                     shape_text(norm.weight->sizes), columns);
  }
  setting.weight = arguments.floats(weight_name, *norm.weight).first;
  setting.is_aligned = setting.weight.has_aligned_rows();
  setting.weight_offset = norm.weight_offset;
  return setting;
}

NormProblem check_rms_norm(Arguments& arguments, const ConstTensor& x, const RmsNorm& norm, const Tensor& y,
                           const RmsNormOptions& options) {
  if (options.residual.has_value() != options.sum.has_value())
    arguments.reject("give both residual and sum, or neither");
  const auto input = [&](std::string_view name, const ConstTensor& tensor) {
    const bool is_output = is_same_view(tensor, y) || (options.sum && is_same_view(tensor, *options.sum));
    return is_output ? as_matrix(tensor) : arguments.input(name, tensor);
  };
  NormProblem problem{.x = {}, .norm = {}, .y = arguments.output("y", y)};
  if (options.residual && options.sum) {
    problem.sum = arguments.output("sum", *options.sum);
    problem.residual = input("residual", *options.residual);
    require_like(arguments, "residual", *options.residual, "x", x);
    require_like(arguments, "sum", *options.sum, "x", x);
  }
  problem.x = input("x", x);
  require_like(arguments, "y", y, "x", x);
  problem.norm = check_norm(arguments, "weight", norm, problem.x.columns);
  return problem;
}

}  // namespace tileweft::detail
