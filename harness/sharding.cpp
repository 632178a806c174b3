#include "harness/sharding.hpp"

namespace tileweft::harness {

Sharding::Part Sharding::part(const GemmSpec& spec, int rank) const {
  const Range all_m{0, spec.m};
  const Range all_n{0, spec.n};
  const Range own_m = shard_range(spec.m, rank, ranks);
  const Range own_n = shard_range(spec.n, rank, ranks);
  const bool d_by_rows = splits_d_by_rows();
  return {.a_rows = gathers() ? own_m : all_m,
          .b_rows = gathers() ? own_n : all_n,
          .k = gathers() ? Range{0, spec.k} : shard_range(spec.k, rank, ranks),
          .d_rows = d_by_rows ? own_m : all_m,
          .d_columns = d_by_rows ? all_n : own_n};
}

detail::KSplit Sharding::k_split(const GemmSpec& spec) const {
  if (gathers() || (ranks == 1 && strategy == Strategy::automatic)) return {.shards = {{0, spec.k}}};
  detail::KSplit split{.shards = {}, .partial_dtype = f32_partials ? DType::f32 : spec.out_dtype};
  for (int rank = 0; rank < ranks; ++rank) split.shards.push_back(part(spec, rank).k);
  return split;
}

std::size_t Sharding::heap_bytes(const GemmSpec& spec) const {
  const bool splits_m = operand() == Operand::a;
  const std::int64_t rows = splits_m ? spec.m : spec.n;
  if (gathers()) return heap_bytes_for(spec.sizes(rows, spec.k), spec.dtype, ranks);
  return heap_bytes_for(spec.sizes(rows, splits_m ? spec.n : spec.m), f32_partials ? DType::f32 : spec.out_dtype,
                        ranks);
}

}  // namespace tileweft::harness
