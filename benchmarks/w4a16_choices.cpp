// w4a16_choices 1x4096x4096 64x1280x8192 ... > choices.csv

#include "benchmarks/choices.hpp"
#include "gemm/w4a16/plan.hpp"
#include "tools/harness/gemm/w4a16_data.hpp"

namespace {

using namespace tileweft;
using namespace tileweft::detail;
using namespace tileweft::detail::w4a16;
using namespace tileweft::harness;

void time_shape(const std::string& name, const Queue& queue) {
  const GemmSpec spec = parse_shape(name);
  const QuantizedWeight weight = random_weight(spec, {});
  const Array x = random_array(spec.dtype, {spec.m, spec.k}, spec.values, 0);
  std::vector<PlacedW4a16> copies;
  std::vector<W4Problem> problems;
  while (copies.empty() || std::ssize(copies) < copies_to_defeat_cache(gpu, copies[0].bytes())) {
    const PlacedW4a16& copy = copies.emplace_back(
        x.view(), weight, ConstTensor(nullptr, spec.dtype, gpu, {spec.m, spec.n}), GemmOptions{}, gpu);
    Arguments arguments("w4a16_gemm", gpu, "x");
    problems.push_back(check_w4a16(arguments, copy.x.view(), copy.weight, copy.y.view(), {}));
  }

  const GpuModel& model = model_of(gpu.index);
  const W4Shape shape = shape_of(problems[0], queue.processors);
  Memory workspace;
  std::size_t workspace_bytes = 0;
  std::vector<TimedChoice> choices;
  for (const W4Choice& choice : w4_choices(shape, model)) {
    WorkspaceLayout layout;
    const W4Plan plan = plan_w4a16(problems[0], choice, queue.processors, layout);
    workspace_bytes = std::max(workspace_bytes, layout.bytes());
    choices.push_back({choice.text(), estimate_microseconds(choice, shape, model),
                       [&, plan](int copy) { run_w4a16(queue, plan, problems[copy], workspace.get()); }});
  }
  workspace = allocate(gpu, workspace_bytes);
  time_choices(name, choices, choose_w4(shape, model).text(), static_cast<int>(copies.size()), queue.stream);
}

}  // namespace

int main(int argc, char** argv) { return for_each_shape(std::span(argv, argc), time_shape); }
