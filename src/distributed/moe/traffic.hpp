#pragma once

#include "comm/collectives/exchange.hpp"
#include "moe/forward.hpp"

namespace tileweft::detail::distributed {

/// What the ranks of a call of expert parallelism agree on, and this rank's own slots.
struct TrafficShape {
  Operation operation;
  DType dtype;
  std::int64_t hidden;
  int max_tokens;
  moe::Slots own;
};

/// The travel of one call's tokens and results. There are two ways:
///
///     sparse   GPUs that reach each other's heaps move only the rows that are needed.
///     dense    Any other world gathers all tokens, and reduce-scatters each rank's sums.
class Traffic {
 public:
  using Steps = std::function<void(grouped::Scratch&, Traffic&)>;

  /// Throws before anything is enqueued if the heap is too small.
  static void run(comm::WorldState& world, const TrafficShape& shape, const Launch& launch, const Steps& steps);
  static std::size_t workspace_bytes(const comm::WorldState& world, const TrafficShape& shape, const Steps& steps);

  [[nodiscard]] bool is_sparse() const { return world_.device.is_cuda() && !world_.nccl; }
  /// Those of all ranks. Only the dense way has their weights.
  [[nodiscard]] const moe::Slots& slots() const { return slots_; }

  /// Offers this rank's tokens to the others. Returns the matrix in which those of all ranks will arrive.
  Matrix offer(const Matrix& x);

  /// Dense: brings `slots()`, and all tokens if `arriving` has data.
  void gather(const Matrix& arriving = {}) const;
  /// Dense: where this rank's sum for each token of the world goes.
  [[nodiscard]] Output partial_sums() const { return Output(tokens_); }
  void reduce(const Output& y) const;

  /// Sparse: sorts `slots()` into row tiles, and calls `move` while the ranks' heaps are open to each other.
  void with_peers(int tile_rows, const std::function<void(const moe::Sorting&, const moe::Travel&)>& move);
  /// Sparse: the rows that have come back to this rank, and their sum.
  [[nodiscard]] const Matrix& returned() const { return returned_; }
  void sum_returned(const Output& y) const;

  /// Fills a result with NaN if the world has failed.
  void spoil_if_failed(const Matrix& result) const;

 private:
  /// A rehearsal has no `exchange`.
  Traffic(grouped::Scratch& scratch, const comm::WorldState& world, const TrafficShape& shape,
          const comm::Exchange* exchange);

  void stage_routes() const;
  void launch(const char* kernel, std::int64_t items, const auto& params) const;
  [[nodiscard]] Matrix own_part(const Matrix& whole) const;

  grouped::Scratch& scratch_;
  const comm::WorldState& world_;
  const TrafficShape& shape_;
  const comm::Exchange* exchange_;

  // In the heap:
  Matrix table_;   ///< The routes of all ranks, of which this rank writes its own.
  Matrix tokens_;  ///< This rank's, or in the dense way all.
  Matrix returned_;
  std::size_t heap_bytes_ = 0;

  Matrix routes_;  ///< The whole table, in the workspace.
  moe::Slots slots_;
  int* returned_rows_;
};

}  // namespace tileweft::detail::distributed
