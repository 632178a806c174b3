#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "gemm/dense/reference.hpp"
#include "tileweft/detail/segment.hpp"
#include "tileweft/parallel_gemm.hpp"
#include "tools/harness/gemm/gemm_data.hpp"

namespace tileweft::harness {

enum class Schedule : std::uint8_t {
  all_gather_a,
  all_gather_b,
  reduce_scatter_a,
  reduce_scatter_b,
  all_gather_k,
  all_reduce,
  all_scatter,
};

/// How a whole GEMM is shared out. One rank holds all of it under any schedule.
struct Sharding {
  Schedule schedule = Schedule::all_gather_a;
  int ranks = 1;
  Strategy strategy = Strategy::automatic;
  bool f32_partials = false;

  struct Block {
    Range rows;
    Range columns;
  };

  /// One rank's part of each tensor. The bias goes with `c`.
  struct Part {
    Block a;
    Block b;
    Block c;
    Block d;
  };

  [[nodiscard]] detail::Operation operation() const;
  [[nodiscard]] bool gathers() const {
    return schedule <= Schedule::all_gather_b || schedule == Schedule::all_gather_k;
  }
  [[nodiscard]] bool sums() const { return !gathers() && schedule != Schedule::all_scatter; }
  /// Whether every rank ends with all of d.
  [[nodiscard]] bool replicates() const { return schedule >= Schedule::all_reduce; }
  [[nodiscard]] bool splits_d_by_rows() const {
    return schedule == Schedule::all_gather_b || schedule == Schedule::reduce_scatter_a;
  }
  [[nodiscard]] Operand operand() const {
    return schedule == Schedule::all_gather_b || schedule == Schedule::reduce_scatter_b ? Operand::b : Operand::a;
  }

  [[nodiscard]] Part part(const GemmSpec& spec, int rank) const;
  /// The plain GEMM that the rank computes.
  [[nodiscard]] Part local_part(const GemmSpec& spec, int rank) const;
  [[nodiscard]] detail::dense::KSplit k_split(const GemmSpec& spec) const;
  [[nodiscard]] std::size_t heap_bytes(const GemmSpec& spec) const;
};

/// Each schedule with each of its strategies but `automatic`.
std::vector<Sharding> every_strategy(int ranks, bool f32_partials = false);

}  // namespace tileweft::harness
