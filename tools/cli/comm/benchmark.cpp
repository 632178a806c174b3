// The doctor's benchmark: the MLP of Llama 3 70B, split among the ranks.

#include <fmt/format.h>

#include <cmath>
#include <optional>

#include "runtime/arithmetic.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"
#include "tools/cli/comm/doctor.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/comm/rivals.hpp"
#include "tools/harness/comm/shared_verdict.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::cli {
namespace {

using detail::Operation;

constexpr std::int64_t hidden_size = 8192;
constexpr std::int64_t inner_size = 28672;
constexpr std::int64_t most_tokens = 4096;

struct BenchmarkCase {
  Operation operation;
  std::int64_t tokens;
  std::vector<double> seconds = {};  ///< Ours, and then the rivals' if they ran.
};

std::vector<BenchmarkCase> benchmark_cases(int ranks) {
  std::vector<BenchmarkCase> cases;
  for (const std::int64_t tokens : {1, 64, 1024}) cases.push_back({Operation::all_reduce, tokens});
  for (const Operation operation :
       {Operation::all_gather_gemm, Operation::gemm_reduce_scatter, Operation::gemm_all_reduce}) {
    // NCCL needs equal shards.
    for (const std::int64_t tokens : {std::int64_t{64}, std::int64_t{512}, most_tokens})
      cases.push_back({operation, std::max<std::int64_t>(tokens / ranks, 1) * ranks});
  }
  return cases;
}

/// One rank's tensors, which all cases share.
class SplitMlp {
 public:
  SplitMlp(World& world, std::uint64_t seed)
      : world_(world),
        inner_(detail::round_up(inner_size / world.size(), std::int64_t{8})),
        inputs_(random(most_tokens * std::max(inner_, hidden_size), 2 * (seed + world.rank()))),
        weight_(random(inner_ * hidden_size, 2 * (seed + world.rank()) + 1)),
        between_(world.device(), DType::bf16, {most_tokens * hidden_size}),
        ours_(world.device(), DType::bf16, inputs_.view().sizes),
        theirs_(world.device(), DType::bf16, inputs_.view().sizes) {}

  void poison() const { ours_.poison(world_.stream()); }

  void run_ours(const BenchmarkCase& which) const {
    const auto [x, weight, y] = operands(which, ours_);
    if (which.operation == Operation::all_reduce) all_reduce(world_, x, y);
    if (which.operation == Operation::all_gather_gemm) all_gather_gemm(world_, x, weight, y);
    if (which.operation == Operation::gemm_reduce_scatter) gemm_reduce_scatter(world_, x, weight, y);
    if (which.operation == Operation::gemm_all_reduce) gemm_all_reduce(world_, x, weight, y);
  }

  void run_theirs(const BenchmarkCase& which, const harness::Rivals& rivals) const {
    const auto [x, weight, y] = operands(which, theirs_);
    const Tensor between = matrix_in(between_, which.tokens, hidden_size);
    if (which.operation == Operation::all_reduce) return rivals.all_reduce(x, y);
    if (which.operation == Operation::all_gather_gemm) {
      rivals.all_gather(x, between);
      return rivals.gemm(between, weight, y);
    }
    rivals.gemm(x, weight, between);
    which.operation == Operation::gemm_all_reduce ? rivals.all_reduce(between, y) : rivals.reduce_scatter(between, y);
  }

  /// Compares the first and the last row of the two results. NCCL rounds its sums at every hop.
  [[nodiscard]] harness::Verdict compare(const BenchmarkCase& which) const {
    const Tensor y = operands(which, ours_).y;
    harness::Verdict verdict{.outputs = y.sizes[0] * y.sizes[1], .first_wrong = {}};
    for (const std::int64_t row : {std::int64_t{0}, y.sizes[0] - 1}) {
      const std::vector<float> ours = row_of(ours_, row, y.sizes[1]);
      const std::vector<float> theirs = row_of(theirs_, row, y.sizes[1]);
      const double tolerance = 0.03 * std::abs(std::ranges::max(theirs));
      for (std::size_t column = 0; column < ours.size(); ++column, ++verdict.checked) {
        if (std::abs(ours[column] - theirs[column]) <= tolerance || verdict.wrong++ > 0) continue;
        verdict.first_wrong = fmt::format("{} gives {} at [{}, {}], but NCCL and cuBLAS give {}",
                                          detail::name_of(which.operation), ours[column], row, column, theirs[column]);
      }
    }
    return verdict;
  }

 private:
  struct Operands {
    Tensor x;
    Tensor weight;
    Tensor y;
  };

  [[nodiscard]] harness::Array random(std::int64_t elements, std::uint64_t seed) const {
    const harness::Array host = harness::random_array(DType::bf16, {elements}, harness::Values::normal, seed);
    return harness::Array::copy_of(host.view(), world_.device(), DType::bf16);
  }

  static Tensor matrix_in(const harness::Array& array, std::int64_t rows, std::int64_t columns) {
    return {array.view().data, DType::bf16, array.view().device, {rows, columns}};
  }

  [[nodiscard]] std::vector<float> row_of(const harness::Array& array, std::int64_t row, std::int64_t columns) const {
    std::vector<std::uint16_t> bits(columns);
    detail::copy_and_wait(world_.device(), bits.data(), static_cast<std::uint16_t*>(array.view().data) + row * columns,
                          sizeof(std::uint16_t) * columns, world_.stream());
    std::vector<float> values(columns);
    std::ranges::transform(bits, values.begin(), detail::from_bf16);
    return values;
  }

  [[nodiscard]] Operands operands(const BenchmarkCase& which, const harness::Array& output) const {
    const std::int64_t tokens = which.tokens;
    const std::int64_t shard = tokens / world_.size();
    if (which.operation == Operation::all_gather_gemm)
      return {matrix_in(inputs_, shard, hidden_size), matrix_in(weight_, inner_, hidden_size),
              matrix_in(output, tokens, inner_)};
    return {matrix_in(inputs_, tokens, which.operation == Operation::all_reduce ? hidden_size : inner_),
            matrix_in(weight_, hidden_size, inner_),
            matrix_in(output, which.operation == Operation::gemm_reduce_scatter ? shard : tokens, hidden_size)};
  }

  World& world_;
  std::int64_t inner_;  ///< This rank's part of `inner_size`.
  harness::Array inputs_;
  harness::Array weight_;
  harness::Array between_;  ///< What passes between the rivals' collective and their GEMM.
  harness::Array ours_;
  harness::Array theirs_;
};

/// Returns why the rivals could not run, if they could not.
std::string time_cases(World& world, std::vector<BenchmarkCase>& cases, const CommonFlags& common,
                       harness::Verdict& verdict) {
  const SplitMlp mlp(world, common.seed);
  std::optional<harness::Rivals> rivals;
  std::string why_alone;
  try {
    rivals.emplace(world);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::world_failed) throw;
    why_alone = error.what();
  }
  harness::meet_hosts(world);
  Progress progress(world.rank() == 0);
  for (BenchmarkCase& which : cases) {
    std::vector<harness::Workload> workloads{
        {world.device(), world.stream(), 1, [&](int) { mlp.run_ours(which); }, &world}};
    if (rivals)
      workloads.push_back({world.device(), world.stream(), 1, [&](int) { mlp.run_theirs(which, *rivals); }, &world});
    which.seconds = measure_in_turn(workloads, [&] { mlp.poison(); }, common, progress);
    if (rivals) verdict.add(share_verdict(world, mlp.compare(which)));
  }
  harness::meet_hosts(world);  // Freeing waits for the whole GPU.
  return why_alone;
}

}  // namespace

harness::Verdict add_benchmark(Report& report, const Team& team, const CommonFlags& common) {
  std::vector<BenchmarkCase> timed;
  harness::Verdict verdict;
  std::string why_alone;
  team.run(heap_bytes_for({most_tokens, hidden_size}, DType::bf16, team.size()), [&](World& world) {
    std::vector<BenchmarkCase> cases = benchmark_cases(world.size());
    harness::Verdict own;
    const std::string why = time_cases(world, cases, common, own);
    if (world.rank() == 0) std::tie(timed, verdict, why_alone) = std::tie(cases, own, why);
  });

  report.add("benchmark", fmt::format("an MLP of {} and {} in bf16, in microseconds", hidden_size, inner_size));
  if (!why_alone.empty()) report.add("", "without rivals: " + why_alone, {{"why_no_rivals", why_alone}});
  constexpr std::string_view columns = "{:<21}{:>7}{:>11}{:>16}{:>8}";
  report.add("", fmt::format(columns, "operation", "tokens", "ours", "NCCL + cuBLAS", "ratio"));
  Report::Json rows = Report::Json::array();
  for (const auto& [operation, tokens, seconds] : timed) {
    const double ours = seconds.front() * 1e6;
    const double theirs = seconds.back() * 1e6;
    const auto if_rivalled = [&](const std::string& text) { return why_alone.empty() ? text : "-"; };
    report.add(
        "", fmt::format(columns, detail::name_of(operation), tokens, fmt::format("{:.1f}", ours),
                        if_rivalled(fmt::format("{:.1f}", theirs)), if_rivalled(fmt::format("{:.2f}", theirs / ours))));
    rows.push_back({{"operation", detail::name_of(operation)},
                    {"tokens", tokens},
                    {"ours_us", ours},
                    {"rivals_us", why_alone.empty() ? Report::Json(theirs) : Report::Json()}});
  }
  report.add_facts({{"benchmark", rows}});
  return verdict;
}

}  // namespace tileweft::cli
