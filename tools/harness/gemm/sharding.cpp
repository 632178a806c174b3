#include "tools/harness/gemm/sharding.hpp"

#include "distributed/gemm/scatter/plan.hpp"

namespace tileweft::harness {

using detail::Operation;

Operation Sharding::operation() const {
  if (schedule == Schedule::all_gather_k) return Operation::all_gather_k_gemm;
  if (gathers()) return Operation::all_gather_gemm;
  if (replicates()) return sums() ? Operation::gemm_all_reduce : Operation::gemm_all_scatter;
  return Operation::gemm_reduce_scatter;
}

Sharding::Part Sharding::local_part(const GemmSpec& spec, int rank) const {
  const auto range = [&](std::int64_t size, bool is_split) {
    return is_split ? shard_range(size, rank, ranks) : Range{0, size};
  };
  const Range m = range(spec.m, schedule == Schedule::all_gather_b);
  const Range n = range(spec.n, !sums() && schedule != Schedule::all_gather_b);
  const Range k = range(spec.k, sums());
  return {.a = {m, k}, .b = {n, k}, .c = {m, n}, .d = {m, n}};
}

Sharding::Part Sharding::part(const GemmSpec& spec, int rank) const {
  Part part = local_part(spec, rank);
  const auto split = [&](Range& range) { range = shard_range(range.size(), rank, ranks); };
  if (schedule == Schedule::all_gather_a) split(part.a.rows);
  if (schedule == Schedule::all_gather_b) split(part.b.rows);
  if (schedule == Schedule::all_gather_k) split(part.a.columns);
  if (schedule == Schedule::reduce_scatter_a) split(part.c.rows);
  if (schedule == Schedule::reduce_scatter_b) split(part.c.columns);
  part.d = replicates() ? Block{{0, spec.m}, {0, spec.n}} : part.c;
  return part;
}

detail::dense::KSplit Sharding::k_split(const GemmSpec& spec) const {
  if (!sums() || (ranks == 1 && strategy == Strategy::automatic)) return {.shards = {{0, spec.k}}};
  detail::dense::KSplit split{
      .shards = {},
      .partial_dtype = detail::distributed::partial_type(spec.out_dtype, f32_partials, strategy),
      .is_in_order = strategy != Strategy::atomic};
  for (int rank = 0; rank < ranks; ++rank) split.shards.push_back(shard_range(spec.k, rank, ranks));
  return split;
}

std::size_t Sharding::heap_bytes(const GemmSpec& spec) const {
  if (gathers())
    return heap_bytes_for(spec.sizes(operand() == Operand::a ? spec.m : spec.n, spec.k), spec.dtype, ranks);
  return heap_bytes_for(spec.sizes(spec.m, spec.n),
                        detail::distributed::partial_type(spec.out_dtype, f32_partials && sums(), strategy), ranks);
}

std::vector<Sharding> every_strategy(int ranks, bool f32_partials) {
  std::vector<Sharding> all;
  for (int number = 0; number <= static_cast<int>(Schedule::all_scatter); ++number) {
    const auto schedule = static_cast<Schedule>(number);
    for (const Strategy strategy : detail::distributed::strategies_of(Sharding{schedule}.operation()).subspan(1))
      all.push_back({schedule, ranks, strategy, f32_partials});
  }
  return all;
}

}  // namespace tileweft::harness
