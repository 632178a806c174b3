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

/// The size of one sender's slot in an inbox.
constexpr int inbox_slot_packets(int ranks) { return inbox_packets / 2 / ranks; }
/// The most bytes that a one-shot all-reduce takes.
constexpr std::int64_t most_one_shot_bytes(int ranks) { return 8 * std::int64_t{inbox_slot_packets(ranks)}; }

/// Whether a collective is a one-shot or a two-shot kernel. Otherwise it is copies and barriers, and the heap needs
/// room for the whole tensor.
inline bool runs_in_one_kernel(const WorldState& world) { return world.device.is_cuda() && !world.nccl; }

void run_collective(const Collective& collective, const Exchange& exchange, const Queue& queue,
                    const WorldState& world);

}  // namespace tileweft::detail::comm
