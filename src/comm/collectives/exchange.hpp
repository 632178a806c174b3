#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <mutex>
#include <vector>

#include "comm/state.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail::comm {

/// The layout, without an address, of a *slot*: a buffer that can hold any rank's shard of a matrix. The ranks' slots
/// lie one after another.
constexpr Matrix row_slot(const Matrix& whole, int ranks) {
  return padded_matrix(whole.dtype, whole.batches, ceil_div(whole.rows, ranks), whole.columns);
}
constexpr Matrix column_slot(const Matrix& whole, int ranks) {
  return padded_matrix(whole.dtype, whole.batches, whole.rows, ceil_div(whole.columns, ranks));
}

/// The layout of `parts` slots of `elements` elements each, whatever their shape was. All have the same number of rows.
constexpr Matrix flat_slots(DType dtype, int parts, std::int64_t elements) {
  constexpr std::int64_t line = 256;
  return padded_matrix(dtype, 1, parts * ceil_div(elements, line), line);
}

/// The host's side of one call on a world, from the point where its arguments have been checked. It locks out other
/// threads' calls. Unfused operations are written with it once, for both back ends and both transports.
class Exchange {
 public:
  /// `facts` is all that the ranks must agree on. Throws if the world has failed.
  Exchange(WorldState& world, Operation operation, const Queue& queue, std::initializer_list<std::int64_t> facts);

  /// The bytes that a call may use at the start of the heap. If they are fewer than `needed`, all ranks first free the
  /// symmetric memory that no rank holds.
  [[nodiscard]] std::size_t room(std::size_t needed) const;
  /// Reserves `bytes` at the start of this rank's heap, and returns their address. Throws if they do not fit.
  [[nodiscard]] std::byte* stage(std::size_t bytes) const;
  /// Places a padded layout at the start of the heap.
  [[nodiscard]] Matrix in_heap(const Matrix& layout) const { return layout.placed_at(stage(padded_bytes(layout))); }
  /// Like `in_heap`, for this rank's term of a sum. Over NCCL it also reserves slots for the peers' terms.
  [[nodiscard]] Matrix as_term(const Matrix& layout) const { return layout.placed_at(stage(term_bytes(layout))); }
  /// Places a padded layout after all that `as_term(term)` reserves.
  [[nodiscard]] Matrix after_term(const Matrix& term, const Matrix& layout) const;
  /// Where in the heap this rank's columns of `whole` go.
  [[nodiscard]] Matrix own_columns(const Matrix& whole) const;
  /// What a kernel needs to make this call by itself.
  [[nodiscard]] Call call(int steps) const;
  /// A word on the device that is not 0 once the world has failed.
  [[nodiscard]] const std::uint64_t* failure() const;

  /// Fills the rows of `whole` from every rank's `shard`. They pass through `staged`, which comes from `in_heap`, has
  /// the shape of `whole`, and may be `whole` itself.
  void all_gather(const Matrix& shard, const Matrix& staged, const Matrix& whole) const;
  /// Fills `whole` from every rank's `own_columns`.
  void all_gather_columns(const Matrix& whole) const;
  /// Sums this rank's rows of every rank's `staged`, which comes from `as_term`, into `output`.
  void reduce_scatter(const Matrix& staged, const Output& output) const;
  /// Like `reduce_scatter`, but `output` gets all rows.
  void all_reduce(const Matrix& staged, const Output& output) const;

  /// Fills `to` from the root's `staged`, which is in the heap and has no gaps.
  void broadcast(const Matrix& staged, int root, const Matrix& to) const;
  /// A call that moves nothing.
  void barrier() const;

  /// Ends the call. On the CPU its work is done by now, so a failure is thrown at once.
  void end() const;

 private:
  using Transfers = std::vector<driver::Transfer>;

  /// Calls `read` at a time when `on_rank` reaches the data that the peers have staged. With shared memory, that is
  /// between two barriers. Over NCCL, it is after the transfers that `list(transfers, peer)` adds.
  void with_peers(const std::function<void(Transfers&, int peer)>& list, const std::function<void()>& read) const;
  [[nodiscard]] std::size_t term_bytes(const Matrix& layout) const;
  [[nodiscard]] Matrix on_rank(const Matrix& in_own_heap, int rank) const;
  [[nodiscard]] Matrix columns_of(const Matrix& whole, int rank) const;

  WorldState& world_;
  std::scoped_lock<std::mutex> lock_;
  Operation operation_;
  Queue queue_;
  std::uint64_t signature_;
};

}  // namespace tileweft::detail::comm
