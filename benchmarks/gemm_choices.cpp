// gemm_choices 128x4096x4096 1024x1280x8192 ... > choices.csv

#include "benchmarks/choices.hpp"
#include "gemm/dense/plan.hpp"
#include "tools/harness/gemm/placed_gemm.hpp"

namespace {

using namespace tileweft;
using namespace tileweft::detail;
using namespace tileweft::detail::dense;
using namespace tileweft::harness;

void time_shape(const std::string& name, const Queue& queue) {
  const GemmData data(parse_shape(name));
  const int count = copies_to_defeat_cache(gpu, data.bytes());
  std::vector<PlacedGemm> copies;
  std::vector<GemmProblem> problems;
  while (std::ssize(copies) < count) {
    const PlacedGemm& copy = copies.emplace_back(data, gpu);
    problems.push_back({as_matrix(copy.a.view()), as_matrix(copy.b.view()), 1, Output(as_matrix(copy.d.view()))});
  }

  const GpuModel& model = model_of(gpu.index);
  const GemmShape shape = shape_of(problems[0], queue.processors);
  std::vector<TimedChoice> choices;
  for (const GemmChoice& choice : gemm_choices(shape, model)) {
    WorkspaceLayout none;
    const GemmPlan plan = plan_gemm(problems[0], choice, model, queue.processors, none);
    choices.push_back({choice.text(), estimate_microseconds(choice, shape, model),
                       [&, plan](int copy) { run_gemm(queue, plan, problems[copy], nullptr); }});
  }
  time_choices(name, choices, choose_gemm(shape, model).text(), count, queue.stream);
}

}  // namespace

int main(int argc, char** argv) { return for_each_shape(std::span(argv, argc), time_shape); }
