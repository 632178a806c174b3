#pragma once

#include "comm/collectives/exchange.hpp"
#include "comm/collectives/params.hpp"
#include "tileweft/collectives.hpp"

namespace tileweft::detail::comm {

/// A collective whose arguments have been checked.
struct Collective {
  Operation operation;
  Matrix from;
  Matrix to;
  Cut::Kind cut = Cut::Kind::octets;
  int root = -1;
  AllReduceAlgorithm algorithm = AllReduceAlgorithm::automatic;

  [[nodiscard]] const Matrix& whole() const { return operation == Operation::all_gather ? to : from; }
};

/// The most bytes that a one-shot all-reduce takes.
constexpr std::int64_t most_one_shot_bytes(int ranks) { return 8 * std::int64_t{inbox_packets / 2 / ranks}; }

/// Runs a collective as a one-shot or a two-shot kernel.
void run_in_one_kernel(const Collective& collective, const Exchange& exchange, const Queue& queue, int ranks);
/// Runs a collective as copies and barriers. The heap needs room for the whole tensor.
void run_unfused(const Collective& collective, const Exchange& exchange, const Queue& queue, int rank, int ranks);

}  // namespace tileweft::detail::comm
