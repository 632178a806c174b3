// wgrad_choices NxHxWxCxKxRxSxSTRIDExPADDING ... > choices.csv

#include "benchmarks/choices.hpp"
#include "conv/plan.hpp"
#include "tools/harness/conv/wgrad_data.hpp"

namespace {

using namespace tileweft;
using namespace tileweft::detail;
using namespace tileweft::detail::conv;
using namespace tileweft::harness;

WgradSpec parse_layer(std::string text) {
  std::ranges::replace(text, 'x', ' ');
  std::istringstream words(text);
  std::array<std::int64_t, 9> sizes{};
  for (std::int64_t& size : sizes) words >> size;
  if (!words || !words.eof()) fail(ErrorKind::invalid_argument, "a layer is such as 34x56x56x64x256x3x3x1x1");
  const auto [n, h, w, c, k, r, s, stride, padding] = sizes;
  return {{n, h, w, c}, {k, r, s, c}, {.stride = {stride, stride}, .padding = {padding, padding}}};
}

void time_shape(const std::string& name, const Queue& queue, RandomPool& pool) {
  const WgradSpec spec = parse_layer(name);
  const auto bytes = [](const Dims& sizes) { return 2 * sizes[0] * sizes[1] * sizes[2] * sizes[3]; };
  const auto input = [&](const Dims& sizes) { return ConstTensor(pool.take(bytes(sizes)), DType::bf16, gpu, sizes); };
  const int count = copies_to_defeat_cache(gpu, static_cast<double>(bytes(spec.x) + bytes(spec.dy()) + bytes(spec.dw)));
  std::vector<Array> outputs;
  std::vector<WgradProblem> problems;
  for (int copy = 0; copy < count; ++copy) {
    const Array& dw = outputs.emplace_back(gpu, DType::bf16, spec.dw);
    Arguments arguments("conv2d_wgrad", gpu, "x");
    problems.push_back(check_wgrad(arguments, input(spec.x), input(spec.dy()), dw.view(), spec.options));
  }

  const GpuModel& model = model_of(gpu.index);
  const WgradShape shape = shape_of(problems[0], queue.processors, queue.tier());
  Memory workspace;
  std::size_t workspace_bytes = 0;
  std::vector<TimedChoice> choices;
  for (const WgradChoice& choice : wgrad_choices(shape, model)) {
    std::vector<WgradPlan> plans;
    for (const WgradProblem& problem : problems) {
      WorkspaceLayout layout;
      plans.push_back(plan_wgrad(problem, choice, queue.processors, queue.tier(), layout));
      workspace_bytes = std::max(workspace_bytes, layout.bytes());
    }
    choices.push_back({choice.text(), estimate_microseconds(choice, shape, model),
                       [&, plans](int copy) { run_wgrad(queue, plans[copy], problems[copy], workspace.get()); }});
  }
  workspace = allocate(gpu, workspace_bytes);
  time_choices(name, choices, choose_wgrad(shape, model).text(), count, queue);
}

}  // namespace

int main(int argc, char** argv) { return for_each_shape(std::span(argv, argc), time_shape); }
