// w4a16_choices 1x4096x4096 64x1280x8192:zeros ... > choices.csv

#include "benchmarks/choices.hpp"
#include "gemm/w4a16/plan.hpp"

namespace {

using namespace tileweft;
using namespace tileweft::detail;
using namespace tileweft::detail::w4a16;
using namespace tileweft::harness;

void time_shape(const std::string& name, const Queue& queue, RandomPool& pool) {
  const GemmSpec spec = parse_shape(name.substr(0, name.find(':')));
  // Any bytes will do for codes, and the pool's numbers make sound scales.
  const quant::PackedLayout weight{.n = spec.n,
                                   .k = spec.k,
                                   .steps = ceil_div(spec.k, quant::WeightTile::depth),
                                   .weight_tile = {.has_zeros = name.ends_with(":zeros"), .scale_type = Half::bf16}};
  const auto bytes = static_cast<std::int64_t>(weight.bytes());
  const int count = copies_to_defeat_cache(gpu, static_cast<double>(bytes + 2 * spec.m * (spec.n + spec.k)));
  const Array outputs(gpu, DType::bf16, {count, spec.m, spec.n});
  std::vector<W4Problem> problems;
  for (int copy = 0; copy < count; ++copy) {
    const Matrix y{as_matrix(outputs.view()).at(copy, 0, 0), DType::bf16, 1, spec.m, spec.n, 0, spec.n, 1};
    problems.push_back({pool.matrix(spec.m, spec.k), weight, pool.take(bytes), 1, Output(y)});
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
  time_choices(name, choices, choose_w4(shape, model).text(), count, queue);
}

}  // namespace

int main(int argc, char** argv) { return for_each_shape(std::span(argv, argc), time_shape); }
