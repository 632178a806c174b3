#include "tools/harness/gemm/gemm_data.hpp"

namespace tileweft::harness {

GemmData::GemmData(const GemmSpec& spec, const GemmInputs& given)
    : spec(spec), c(given.c), bias(given.bias), d(Device::cpu(), spec.out_dtype, spec.sizes(spec.m, spec.n)) {
  const auto random = [&](DType dtype, const Dims& sizes, int input) {
    return random_array(dtype, sizes, spec.values, random_bits(spec.seed, input));
  };
  a = given.a ? *given.a : random(spec.dtype, spec.sizes(spec.m, spec.k), 0);
  b = given.b ? *given.b : random(spec.dtype, spec.sizes(spec.n, spec.k), 1);
  if (!c && spec.beta != 0) c = random(spec.out_dtype, d.view().sizes, 2);
  if (!bias && spec.bias) bias = random(spec.out_dtype, {spec.n}, 3);
}

GemmOptions GemmData::options() const {
  return {spec.alpha, spec.beta, view_of(c), view_of(bias), spec.is_tf32, spec.activation};
}

detail::dense::GemmProblem GemmData::problem() const {
  detail::Arguments arguments("gemm", Device::cpu(), "a");
  const detail::dense::GemmProblem problem =
      detail::dense::check_operands(arguments, a.view(), b.view(), d.view(), options());
  require_rows_match(arguments, problem);
  require_columns_match(arguments, problem);
  return problem;
}

double GemmData::bytes() const {
  return static_cast<double>(a.bytes() + b.bytes() + d.bytes() + (c && spec.beta != 0 ? c->bytes() : 0) +
                             (bias ? bias->bytes() : 0));
}

}  // namespace tileweft::harness
