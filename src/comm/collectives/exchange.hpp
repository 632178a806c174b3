#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <mutex>
#include <span>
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
/// threads' calls. Unfused operations are written with it once, for both back ends and any domains: NCCL moves data
/// along the rails, and ranks read the rest from the heaps of their own domain. So a byte that several ranks of a
/// domain need reaches it once, and a sum leaves it as one term.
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
  /// Places a padded layout after `first`, which comes from `in_heap`.
  [[nodiscard]] Matrix after(const Matrix& first, const Matrix& layout) const;
  /// Where in the heap this rank's columns of `whole` go.
  [[nodiscard]] Matrix own_columns(const Matrix& whole) const;
  /// What a kernel needs to make this call by itself.
  [[nodiscard]] Call call(int steps) const;
  /// A word on the device that is not 0 once the world has failed.
  [[nodiscard]] const std::uint64_t* failure() const;

  /// Calls `read` between two barriers of the domain, when its ranks may use each other's heaps.
  void with_domain(const std::function<void()>& read) const;

  /// Fills the rows of `whole` from every rank's `shard`. They pass through `staged`, which comes from `in_heap`, has
  /// the shape of `whole`, and may be `whole` itself.
  void all_gather(const Matrix& shard, const Matrix& staged, const Matrix& whole) const;
  /// Fills `whole` from every rank's `own_columns`, or only from those of other domains.
  void all_gather_columns(const Matrix& whole, bool has_own_domain = false) const;
  /// Brings the rows or the columns of this rail's other ranks into `whole`, a padded matrix that has this rank's.
  void gather_rows_of_rail(const Matrix& whole) const;
  void gather_columns_of_rail(const Matrix& whole) const;
  /// Sums this rank's rows of every rank's `staged`, which comes from `in_heap`, into `output`, which may take
  /// only the first of them.
  void reduce_scatter(const Matrix& staged, const Output& output) const;
  /// Like `reduce_scatter`, but `output` gets all rows.
  void all_reduce(const Matrix& staged, const Output& output) const;
  /// The first half of an `all_reduce` has given `whole` this rank's rows. This is the second.
  void share_sums(const Matrix& whole) const;
  /// Ends a reduce-scatter across domains. For each rank of this rail, `sum_domain` must enqueue this domain's sum
  /// of that rank's rows of `whole`. Those go to their owners, which add them into `output`.
  void sum_domains(const Matrix& whole, const std::function<void(std::span<const Output> sums)>& sum_domain,
                   const Output& output) const;

  /// Fills `to` from the root's `staged`, which is in the heap and has no gaps.
  void broadcast(const Matrix& staged, int root, const Matrix& to) const;
  /// A call that moves nothing.
  void barrier() const;

  /// Ends the call. On the CPU its work is done by now, so a failure is thrown at once.
  void end() const;

 private:
  using Transfers = std::vector<driver::Transfer>;

  /// Makes the transfers that `list(transfers, peer)` adds for each other rank of this rail, if there are any.
  void with_rail(const std::function<void(Transfers&, int peer)>& list) const;
  /// Sends this rank's `part(rank)`, whole rows of a padded matrix, along the rail, and receives those of the others.
  void gather_rail(const std::function<Matrix(int rank)>& part) const;
  /// Sends each rank of the rail `term_for(rank)`, and sums what they send into `output`. Any term fits in `slot`.
  void sum_rail(const Matrix& slot, const std::function<Matrix(int rank)>& term_for, const Output& output) const;

  /// A padded layout for each domain, for the work that is enqueued while this lives.
  struct DomainSlots {
    Memory memory;
    Matrix layout;

    [[nodiscard]] Matrix operator[](int domain) const {
      return layout.placed_at(memory.get() + domain * padded_bytes(layout));
    }
  };
  /// In the heap, after all that this call has staged. If they do not fit there, their memory is borrowed.
  [[nodiscard]] DomainSlots slots_for(const Matrix& layout) const;
  [[nodiscard]] Matrix on_rank(const Matrix& in_own_heap, int rank) const;
  [[nodiscard]] Matrix columns_of(const Matrix& whole, int rank) const;

  WorldState& world_;
  std::scoped_lock<std::mutex> lock_;
  Operation operation_;
  Queue queue_;
  std::uint64_t signature_;
  mutable std::size_t staged_ = 0;
  mutable bool has_met_domain_ = false;
};

}  // namespace tileweft::detail::comm
