#pragma once

#include <cstdint>
#include <initializer_list>
#include <mutex>

#include "runtime/output.hpp"
#include "world/state.hpp"

namespace tileweft::detail {

/// Room for every rank's contribution to one shard of a matrix that is split by rows, not yet placed. Source s has
/// the batches from s * `batches` on. No layout in a heap is larger.
constexpr Matrix inbox_layout(DType dtype, std::int64_t batches, std::int64_t rows, std::int64_t columns, int ranks) {
  return padded_matrix(dtype, ranks * batches, ceil_div(rows, ranks), columns);
}

/// One call on a world, on the host, from when its arguments have been checked. It keeps other threads' calls out.
/// Unfused operations are written with it once, for both back ends.
class Exchange {
 public:
  /// `facts` is all that the ranks must agree on. Throws if the world has failed.
  Exchange(WorldState& world, Operation operation, const Queue& queue, std::initializer_list<std::int64_t> facts);

  /// What a call may use at the start of the heap. If that is less than `needed`, all ranks first free what they can.
  [[nodiscard]] std::size_t room(std::size_t needed) const;
  /// Places a padded layout at the start of this rank's heap. Throws if it does not fit.
  [[nodiscard]] Matrix in_heap(const Matrix& layout) const;
  /// What a kernel needs to make this call by itself.
  [[nodiscard]] Call call(int steps) const;
  /// A word on the device that is not 0 once the world has failed.
  [[nodiscard]] const std::uint64_t* failure() const;

  /// Fills the rows of `whole` from every rank's `shard`. They pass through `staged`, which is `in_heap`, has the
  /// shape of `whole`, and may be it.
  void all_gather(const Matrix& shard, const Matrix& staged, const Matrix& whole) const;
  /// Sums this rank's rows of every rank's `staged`, which is `in_heap`, into `output`.
  void reduce_scatter(const Matrix& staged, const Output& output) const;

  /// Fills `to` from the root's `staged`, which is `in_heap`.
  void broadcast(const Matrix& staged, int root, const Matrix& to) const;
  /// A call that moves nothing.
  void barrier() const;

  /// The CPU has finished by now, so it reports a failure at once.
  void end() const;

 private:
  [[nodiscard]] Matrix on_rank(const Matrix& in_own_heap, int rank) const;

  WorldState& world_;
  std::scoped_lock<std::mutex> lock_;
  Operation operation_;
  Queue queue_;
  std::uint64_t signature_;
};

}  // namespace tileweft::detail
