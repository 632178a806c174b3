#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/reference.hpp"
#include "harness/gemm_data.hpp"
#include "tileweft/parallel_gemm.hpp"

namespace tileweft::harness {

enum class Schedule : std::uint8_t { all_gather_a, all_gather_b, reduce_scatter_a, reduce_scatter_b };

/// How a whole GEMM is shared out. One rank holds all of it under any schedule.
struct Sharding {
  Schedule schedule = Schedule::all_gather_a;
  int ranks = 1;
  Strategy strategy = Strategy::automatic;
  bool f32_partials = false;

  /// One rank's part of each tensor.
  struct Part {
    Range a_rows;
    Range b_rows;
    Range k;
    Range d_rows;
    Range d_columns;
  };

  [[nodiscard]] bool gathers() const { return schedule <= Schedule::all_gather_b; }
  [[nodiscard]] bool splits_d_by_rows() const {
    return schedule == Schedule::all_gather_b || schedule == Schedule::reduce_scatter_a;
  }
  [[nodiscard]] Operand operand() const {
    return schedule == Schedule::all_gather_a || schedule == Schedule::reduce_scatter_a ? Operand::a : Operand::b;
  }

  [[nodiscard]] Part part(const GemmSpec& spec, int rank) const;
  [[nodiscard]] detail::KSplit k_split(const GemmSpec& spec) const;
  [[nodiscard]] std::size_t heap_bytes(const GemmSpec& spec) const;
};

}  // namespace tileweft::harness
