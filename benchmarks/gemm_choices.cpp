// gemm_choices 128x4096x4096 768x768x32768:tn ... > choices.csv
//
// A suffix gives the layouts of the [M, K] and [K, N] factors: n for row-major, t for transposed. It defaults to nt.

#include "benchmarks/choices.hpp"
#include "gemm/dense/plan.hpp"

namespace {

using namespace tileweft;
using namespace tileweft::detail;
using namespace tileweft::detail::dense;
using namespace tileweft::harness;

void time_shape(const std::string& name, const Queue& queue, RandomPool& pool) {
  const GemmSpec spec = parse_shape(name.substr(0, name.find(':')));
  const auto operand = [&](std::int64_t rows, bool is_k_major) {
    return is_k_major ? pool.matrix(rows, spec.k) : pool.matrix(spec.k, rows).transposed();
  };
  const int count = copies_to_defeat_cache(gpu, 2 * static_cast<double>((spec.m + spec.n) * spec.k + spec.m * spec.n));
  const Array outputs(gpu, DType::bf16, {count, spec.m, spec.n});
  std::vector<GemmProblem> problems;
  for (int copy = 0; copy < count; ++copy) {
    const Matrix d{as_matrix(outputs.view()).at(copy, 0, 0), DType::bf16, 1, spec.m, spec.n, 0, spec.n, 1};
    problems.push_back(
        {operand(spec.m, name.find(":t") == std::string::npos), operand(spec.n, !name.ends_with('n')), 1, Output(d)});
  }

  const GpuModel& model = model_of(gpu.index);
  const GemmShape shape = shape_of(problems[0], queue.processors);
  Memory workspace;
  std::size_t workspace_bytes = 0;
  std::vector<TimedChoice> choices;
  for (const GemmChoice& choice : gemm_choices(shape, model)) {
    WorkspaceLayout layout;
    const GemmPlan plan = plan_gemm(problems[0], choice, model, queue.processors, layout);
    workspace_bytes = std::max(workspace_bytes, layout.bytes());
    choices.push_back({choice.text(), estimate_microseconds(choice, shape, model),
                       [&, plan](int copy) { run_gemm(queue, plan, problems[copy], workspace.get()); }});
  }
  workspace = allocate(gpu, workspace_bytes);
  time_choices(name, choices, choose_gemm(shape, model).text(), count, queue);
}

}  // namespace

int main(int argc, char** argv) { return for_each_shape(std::span(argv, argc), time_shape); }
