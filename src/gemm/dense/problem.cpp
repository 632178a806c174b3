#include "gemm/dense/problem.hpp"

#include <limits>

#include "planning/mainloop_plan.hpp"
#include "runtime/args/addends.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::dense {

namespace {

void check_types(const Arguments& arguments, DType a, DType b, DType d, const GemmOptions& options) {
  constexpr ErrorKind wrong = ErrorKind::wrong_type;
  if (a == DType::i32) arguments.reject(wrong, "a is i32, but must be f16, bf16, f32 or i8");
  if (b != a) arguments.reject(wrong, "b is {}, but must have a's type, {}", name_of(b), name_of(a));
  if (a == DType::f32 && arguments.device().is_cuda() && !options.allow_tf32)
    arguments.reject(wrong, "a is f32, which a GPU would round to TF32; set allow_tf32 to accept that");
  if (!is_integer(d)) return;
  if (a != DType::i8) arguments.reject(wrong, "d is {}, but must hold floating-point numbers, as a does", name_of(d));
  if (d != DType::i32) arguments.reject(wrong, "d is i8, but must be i32, f32, bf16 or f16");
  if (options.alpha != 1 || options.c || options.bias || options.activation != Activation::none)
    arguments.reject("d is i32, which takes no alpha, c, bias or activation; those need a floating-point d");
}

}  // namespace

void require_exact_sums(const Arguments& arguments, const Matrix& a, int ranks) {
  constexpr std::int64_t most_terms = std::numeric_limits<std::int32_t>::max() / (128 * 128);
  if (a.dtype != DType::i8 || a.columns <= most_terms / ranks) return;
  arguments.reject("K is {}, but must be at most {}{}, or a sum of i8 products could overflow i32", a.columns,
                   most_terms / ranks, ranks == 1 ? "" : fmt::format(" on each of {} ranks", ranks));
}

GemmProblem check_tensors(Arguments& arguments, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                          const GemmOptions& options, const std::function<Tensor()>& own_part) {
  GemmProblem problem{.a = arguments.any_matrix("a", a),
                      .b = arguments.any_matrix("b", b),
                      .alpha = options.alpha,
                      .output = {},
                      .activation = options.activation};
  const Matrix whole = arguments.any_matrix("d", d, true);
  check_types(arguments, a.dtype, b.dtype, d.dtype, options);
  problem.output =
      own_part ? check_addends(arguments, "d's shard", own_part(), options) : check_addends(arguments, "d", d, options);
  require_batch(arguments, "a", a.sizes, "d", d.sizes);
  require_batch(arguments, "b", b.sizes, "d", d.sizes);
  require_few_tiles(arguments, whole.batches, whole.rows, whole.columns);
  require_exact_sums(arguments, problem.b);
  return problem;
}

GemmProblem check_operands(Arguments& arguments, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                           const GemmOptions& options, const std::function<Tensor()>& own_part) {
  const GemmProblem problem = check_tensors(arguments, a, b, d, options, own_part);
  if (problem.a.columns != problem.b.columns) {
    arguments.reject("a is {} and b is {}, but their last dimensions (K) must match", shape_text(a.sizes),
                     shape_text(b.sizes));
  }
  return problem;
}

void require_rows_match(const Arguments& arguments, const GemmProblem& problem) {
  if (problem.d().rows == problem.a.rows) return;
  arguments.reject("d has {} rows, but must have one for each of a's {} rows", problem.d().rows, problem.a.rows);
}

void require_columns_match(const Arguments& arguments, const GemmProblem& problem) {
  const bool is_gated = problem.fusions.is_gated();
  if (problem.d().columns == result_columns(arguments, problem.fusions.gating, problem.b.rows)) return;
  arguments.reject("d has {} columns, but must have one for {} of b's {} rows", problem.d().columns,
                   is_gated ? "every two" : "each", problem.b.rows);
}

void require_few_tiles(const Arguments& arguments, std::int64_t batches, std::int64_t rows, std::int64_t columns) {
  if (cluster_tile_count(1, rows, columns) <= max_cluster_tiles &&
      cluster_tile_count(batches, rows, columns) <= max_cluster_tiles)
    return;
  arguments.reject("the product is [{}, {}, {}], but must have at most 2^30 tiles of 256 x 256", batches, rows,
                   columns);
}

}  // namespace tileweft::detail::dense
