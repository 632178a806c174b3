#include "comm/collectives/exchange.hpp"

#include "comm/collectives/barrier.hpp"
#include "comm/collectives/sum.hpp"
#include "comm/heap/symmetric.hpp"
#include "comm/signature.hpp"
#include "comm/split.hpp"
#include "copy/copy.hpp"
#include "runtime/fail.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::comm {
namespace {

using Way = driver::Transfer::Way;

/// Adds a transfer for each batch of `rows`, which are whole rows of a padded matrix.
void add_rows(std::vector<driver::Transfer>& transfers, Way way, int peer, const Matrix& rows) {
  const auto bytes = static_cast<std::size_t>(rows.rows * rows.row_stride * size_of(rows.dtype));
  for (std::int64_t batch = 0; batch < rows.batches && bytes > 0; ++batch)
    transfers.push_back({way, peer, {rows.at(batch, 0, 0), bytes}});
}

}  // namespace

Exchange::Exchange(WorldState& world, Operation operation, const Queue& queue,
                   std::initializer_list<std::int64_t> facts)
    : world_(world),
      lock_(world.calling),
      operation_(operation),
      queue_(queue),
      signature_(signature_of(static_cast<int>(operation), facts)) {
  world.check();
  world.use_stream(queue.stream);
}

std::size_t Exchange::room(std::size_t needed) const {
  const Heap& heap = world_.heap;
  if (needed > heap.staging_bytes() && needed <= heap.bytes()) reclaim_symmetric(world_, queue_.stream);
  return heap.staging_bytes();
}

const std::uint64_t* Exchange::failure() const {
  const Segment& own = world_.segment(world_.rank);
  return queue_.device.is_cuda() ? &own.control->failure : &own.host->failure;
}

std::byte* Exchange::stage(std::size_t bytes) const {
  Heap& heap = world_.heap;
  if (bytes > room(bytes)) {
    const std::size_t symmetric = heap.bytes() - heap.staging_bytes();
    const std::size_t needed = symmetric == 0 ? bytes : round_up(bytes, memory_alignment) + symmetric;
    fail(ErrorKind::out_of_memory, "{}: this call needs heap_bytes = {} ({}{}), but the world was made with {}",
         name_of(operation_), needed, bytes_text(static_cast<double>(needed)),
         symmetric == 0 ? "" : " with the symmetric memory", heap.bytes());
  }
  heap.stage(bytes);
  return world_.segment(world_.rank).heap;
}

std::size_t Exchange::term_bytes(const Matrix& layout) const {
  return padded_bytes(layout) + (world_.nccl ? world_.size * padded_bytes(row_slot(layout, world_.size)) : 0);
}

Matrix Exchange::after_term(const Matrix& term, const Matrix& layout) const {
  return layout.placed_at(stage(term_bytes(term) + padded_bytes(layout)) + term_bytes(term));
}

Matrix Exchange::own_columns(const Matrix& whole) const {
  static_cast<void>(stage(world_.size * padded_bytes(column_slot(whole, world_.size))));
  return columns_of(whole, world_.rank);
}

Matrix Exchange::columns_of(const Matrix& whole, int rank) const {
  const Matrix slot = column_slot(whole, world_.size);
  return slot.placed_at(world_.segment(world_.rank).heap + rank * padded_bytes(slot))
      .column_slice({0, Split(whole.columns, world_.size).range(rank).size()});
}

Call Exchange::call(int steps) const {
  return {.world = world_.handle(), .operation = operation_, .signature = signature_, .steps = steps};
}

Matrix Exchange::on_rank(const Matrix& in_own_heap, int rank) const {
  return in_own_heap.placed_at(world_.segment(rank).heap + (in_own_heap.data - world_.segment(world_.rank).heap));
}

void Exchange::with_peers(const std::function<void(Transfers&, int peer)>& list,
                          const std::function<void()>& read) const {
  if (!world_.nccl) {
    pass_barrier(world_, queue_, {call(1), Barrier::Kind::opening});
    read();
    pass_barrier(world_, queue_, {call(1), Barrier::Kind::closing});
    return;
  }
  Transfers transfers;
  for (int peer = 0; peer < world_.size; ++peer) {
    if (peer != world_.rank) list(transfers, peer);
  }
  world_.nccl->exchange(queue_, call(0), transfers);
  read();
}

void Exchange::all_gather(const Matrix& shard, const Matrix& staged, const Matrix& whole) const {
  const Split split(whole.rows, world_.size);
  const Matrix own = staged.row_slice(split.range(world_.rank));
  if (own != shard) copy_matrix(queue_, shard, own);
  const auto list = [&](Transfers& transfers, int peer) {
    add_rows(transfers, Way::send, peer, own);
    add_rows(transfers, Way::receive, peer, staged.row_slice(split.range(peer)));
  };
  with_peers(list, [&] {
    // Each rank starts at a different peer, so that no link carries all ranks' traffic at once.
    for (int distance = whole == staged ? 1 : 0; distance < world_.size; ++distance) {
      const int peer = (world_.rank + distance) % world_.size;
      const Range rows = split.range(peer);
      copy_matrix(queue_, on_rank(staged.row_slice(rows), peer), whole.row_slice(rows), failure());
    }
  });
}

void Exchange::all_gather_columns(const Matrix& whole) const {
  const auto list = [&](Transfers& transfers, int peer) {
    add_rows(transfers, Way::send, peer, columns_of(whole, world_.rank));
    add_rows(transfers, Way::receive, peer, columns_of(whole, peer));
  };
  with_peers(list, [&] {
    for (int distance = 0; distance < world_.size; ++distance) {
      const int peer = (world_.rank + distance) % world_.size;
      copy_matrix(queue_, on_rank(columns_of(whole, peer), peer),
                  whole.column_slice(Split(whole.columns, world_.size).range(peer)), failure());
    }
  });
}

void Exchange::reduce_scatter(const Matrix& staged, const Output& output) const {
  const Split split(staged.rows, world_.size);
  SumParams sum{.world = world_.handle(),
                .own = staged.row_slice(split.range(world_.rank)),
                .slot_bytes = 0,
                .output = output,
                .lanes_go_down = output.matrix.is_column_major()};
  if (world_.nccl) {
    const Matrix slot = row_slot(staged, world_.size).placed_at(staged.data + padded_bytes(staged));
    const Matrix own_rows = std::exchange(sum.own, slot.row_slice({0, sum.own.rows}));
    sum.slot_bytes = static_cast<std::int64_t>(padded_bytes(slot));
    copy_matrix(queue_, own_rows, sum.own.placed_at(sum.own.data + world_.rank * sum.slot_bytes));
  }
  const auto list = [&](Transfers& transfers, int peer) {
    add_rows(transfers, Way::send, peer, staged.row_slice(split.range(peer)));
    add_rows(transfers, Way::receive, peer, sum.own.placed_at(sum.own.data + peer * sum.slot_bytes));
  };
  with_peers(list, [&] { sum_heaps(queue_, sum); });
}

void Exchange::all_reduce(const Matrix& staged, const Output& output) const {
  const Matrix& whole = output.matrix;
  const Output own = output.row_slice(Split(whole.rows, world_.size).range(world_.rank));
  reduce_scatter(staged, own);
  all_gather(own.matrix, padded_matrix(whole.dtype, whole.batches, whole.rows, whole.columns).placed_at(staged.data),
             whole);
}

void Exchange::broadcast(const Matrix& staged, int root, const Matrix& to) const {
  const auto list = [&](Transfers& transfers, int peer) {
    const auto bytes = static_cast<std::size_t>(staged.batches * staged.rows * staged.columns * size_of(staged.dtype));
    if (bytes > 0 && (peer == root || world_.rank == root))
      transfers.push_back({peer == root ? Way::receive : Way::send, peer, {staged.data, bytes}});
  };
  with_peers(list, [&] { copy_matrix(queue_, on_rank(staged, root), to, failure()); });
}

void Exchange::barrier() const {
  world_.nccl ? world_.nccl->exchange(queue_, call(0), {})
              : pass_barrier(world_, queue_, {call(0), Barrier::Kind::alone});
}

void Exchange::end() const {
  if (!queue_.device.is_cuda()) world_.check();
}

}  // namespace tileweft::detail::comm
