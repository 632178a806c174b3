#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <mutex>
#include <vector>

#include "comm/state.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail::comm {

/// The layout of room for any rank's shard of a matrix, not yet placed. Such slots lie one after another.
constexpr Matrix row_slot(const Matrix& whole, int ranks) {
  return padded_matrix(whole.dtype, whole.batches, ceil_div(whole.rows, ranks), whole.columns);
}
constexpr Matrix column_slot(const Matrix& whole, int ranks) {
  return padded_matrix(whole.dtype, whole.batches, whole.rows, ceil_div(whole.columns, ranks));
}

/// The same for `parts` runs of so many elements, whatever shape they had. Each run has the same number of rows.
constexpr Matrix flat_slots(DType dtype, int parts, std::int64_t elements) {
  constexpr std::int64_t line = 256;
  return padded_matrix(dtype, 1, parts * ceil_div(elements, line), line);
}

/// One call on a world, on the host, from when its arguments have been checked. It keeps other threads' calls out.
/// Unfused operations are written with it once, for both back ends and both transports.
class Exchange {
 public:
  /// `facts` is all that the ranks must agree on. Throws if the world has failed.
  Exchange(WorldState& world, Operation operation, const Queue& queue, std::initializer_list<std::int64_t> facts);

  /// What a call may use at the start of the heap. If that is less than `needed`, all ranks first free what they can.
  [[nodiscard]] std::size_t room(std::size_t needed) const;
  /// The start of this rank's heap. Throws unless so much fits there.
  [[nodiscard]] std::byte* stage(std::size_t bytes) const;
  /// Places a padded layout there.
  [[nodiscard]] Matrix in_heap(const Matrix& layout) const { return layout.placed_at(stage(padded_bytes(layout))); }
  /// The same for a term of a sum, with any room that the others' terms need.
  [[nodiscard]] Matrix as_term(const Matrix& layout) const { return layout.placed_at(stage(term_bytes(layout))); }
  /// Places a padded layout after all that room.
  [[nodiscard]] Matrix after_term(const Matrix& term, const Matrix& layout) const;
  /// Where in the heap this rank's columns of `whole` go.
  [[nodiscard]] Matrix own_columns(const Matrix& whole) const;
  /// What a kernel needs to make this call by itself.
  [[nodiscard]] Call call(int steps) const;
  /// A word on the device that is not 0 once the world has failed.
  [[nodiscard]] const std::uint64_t* failure() const;

  /// Fills the rows of `whole` from every rank's `shard`. They pass through `staged`, which is `in_heap`, has the
  /// shape of `whole`, and may be it.
  void all_gather(const Matrix& shard, const Matrix& staged, const Matrix& whole) const;
  /// Fills `whole` from every rank's `own_columns`.
  void all_gather_columns(const Matrix& whole) const;
  /// Sums this rank's rows of every rank's `staged`, which is `as_term`, into `output`.
  void reduce_scatter(const Matrix& staged, const Output& output) const;
  /// The same for all rows.
  void all_reduce(const Matrix& staged, const Output& output) const;

  /// Fills `to` from the root's `staged`, which is in the heap and has no gaps.
  void broadcast(const Matrix& staged, int root, const Matrix& to) const;
  /// A call that moves nothing.
  void barrier() const;

  /// The CPU has finished by now, so it reports a failure at once.
  void end() const;

 private:
  using Transfers = std::vector<driver::Transfer>;

  /// Calls `read` while `on_rank` reaches what the others have staged. Over NCCL, that is once all has come that
  /// `list(transfers, peer)` asks for.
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
