#include "gemm/problem.hpp"

#include "kernels/loop_plan.hpp"
#include "runtime/addends.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail {

GemmProblem check_operands(Arguments& arguments, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                           const GemmOptions& options) {
  GemmProblem problem{.a = arguments.input("a", a),
                      .b = arguments.input("b", b),
                      .alpha = options.alpha,
                      .output = check_output(arguments, "d", d, options)};
  if (a.dtype == DType::f32) arguments.reject(ErrorKind::wrong_type, "a is f32, but must be f16 or bf16");
  if (b.dtype != a.dtype) {
    arguments.reject(ErrorKind::wrong_type, "b is {}, but must have a's type, {}", name_of(b.dtype), name_of(a.dtype));
  }
  if (problem.a.columns != problem.b.columns) {
    arguments.reject("a is {} and b is {}, but their last dimensions (K) must match", shape_text(a.sizes),
                     shape_text(b.sizes));
  }
  require_batch(arguments, "a", a.sizes, "d", d.sizes);
  require_batch(arguments, "b", b.sizes, "d", d.sizes);
  require_few_tiles(arguments, problem.d().batches, problem.d().rows, problem.d().columns);
  return problem;
}

void require_rows_match(const Arguments& arguments, const GemmProblem& problem) {
  if (problem.d().rows == problem.a.rows) return;
  arguments.reject("d has {} rows, but must have one for each of a's {} rows", problem.d().rows, problem.a.rows);
}

void require_columns_match(const Arguments& arguments, const GemmProblem& problem) {
  if (problem.d().columns == problem.b.rows) return;
  arguments.reject("d has {} columns, but must have one for each of b's {} rows", problem.d().columns, problem.b.rows);
}

void require_few_tiles(const Arguments& arguments, std::int64_t batches, std::int64_t rows, std::int64_t columns) {
  if (cell_count(1, rows, columns) <= max_cells && cell_count(batches, rows, columns) <= max_cells) return;
  arguments.reject("the product is [{}, {}, {}], but must have at most 2^30 tiles of 256 x 256", batches, rows,
                   columns);
}

}  // namespace tileweft::detail
