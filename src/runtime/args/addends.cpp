#include "runtime/args/addends.hpp"

#include "runtime/text.hpp"

namespace tileweft::detail {
namespace {

Matrix check_c(Arguments& arguments, const ConstTensor& c, std::string_view name, const Tensor& d) {
  const Matrix matrix = is_same_view(c, d) ? as_matrix(d) : arguments.input("c", c);
  if (matrix.rows != d.sizes[-2] || matrix.columns != d.sizes[-1]) {
    arguments.reject("c is {}, but must have {}'s shape, {}", shape_text(c.sizes), name, shape_text(d.sizes));
  }
  require_batch(arguments, "c", c.sizes, name, d.sizes);
  return matrix;
}

}  // namespace

Matrix check_bias(Arguments& arguments, const ConstTensor& bias, std::string_view name, const Matrix& result) {
  if (bias.sizes != Dims{result.columns}) {
    arguments.reject("bias is {}, but must be [{}], one value for each column of {}", shape_text(bias.sizes),
                     result.columns, name);
  }
  if (bias.strides.size() != 1) arguments.reject("bias has 1 size but {} strides", bias.strides.size());
  return arguments.input("bias",
                         {bias.data, bias.dtype, bias.device, {result.rows, result.columns}, {0, bias.strides[0]}});
}

void require_batch(const Arguments& arguments, std::string_view name, const Dims& input, std::string_view result_name,
                   const Dims& result) {
  if (input.size() == 2) return;
  if (result.size() == 2 || (input[0] != result[0] && input[0] != 1)) {
    arguments.reject("{} is {} and {} is {}, but their batches must match", name, shape_text(input), result_name,
                     shape_text(result));
  }
}

Output check_output(Arguments& arguments, std::string_view result_name, const Tensor& result,
                    const GemmOptions& options) {
  arguments.output(result_name, result);
  return check_addends(arguments, result_name, result, options);
}

Output check_addends(Arguments& arguments, std::string_view result_name, const Tensor& result,
                     const GemmOptions& options) {
  if (const auto number = static_cast<std::size_t>(options.activation); number >= activation_names.size())
    arguments.reject("activation {} is unknown", number);
  Output output(as_matrix(result));
  if (options.gating != Gating::none) {
    if (options.c || options.beta != 0) arguments.reject("c or beta is given, but cannot go with gating");
    return output;
  }
  if (options.c) {
    const Matrix c = check_c(arguments, *options.c, result_name, result);
    if (options.beta != 0) output.add(c, options.beta);
  } else if (options.beta != 0) {
    arguments.reject("beta is {}, but there is no c", options.beta);
  }
  if (options.bias) output.add(check_bias(arguments, *options.bias, result_name, output.matrix), 1);
  return output;
}

}  // namespace tileweft::detail
