#include "world/exchange.hpp"

#include "kernels/copy.hpp"
#include "runtime/fail.hpp"
#include "runtime/text.hpp"
#include "world/barrier.hpp"
#include "world/signature.hpp"
#include "world/split.hpp"
#include "world/sum.hpp"
#include "world/symmetric.hpp"

namespace tileweft::detail {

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

Matrix Exchange::in_heap(const Matrix& layout) const {
  Heap& heap = world_.heap;
  const std::size_t bytes = padded_bytes(layout);
  if (bytes > room(bytes)) {
    const std::size_t symmetric = heap.bytes() - heap.staging_bytes();
    const std::size_t needed = symmetric == 0 ? bytes : round_up(bytes, memory_alignment) + symmetric;
    fail(ErrorKind::out_of_memory, "{}: this call needs heap_bytes = {} ({}{}), but the world was made with {}",
         name_of(operation_), needed, bytes_text(static_cast<double>(needed)),
         symmetric == 0 ? "" : " with the symmetric memory", heap.bytes());
  }
  heap.stage(bytes);
  return layout.placed_at(world_.segment(world_.rank).heap);
}

Call Exchange::call(int steps) const {
  return {.world = world_.handle(), .operation = operation_, .signature = signature_, .steps = steps};
}

Matrix Exchange::on_rank(const Matrix& in_own_heap, int rank) const {
  return in_own_heap.placed_at(world_.segment(rank).heap + (in_own_heap.data - world_.segment(world_.rank).heap));
}

void Exchange::all_gather(const Matrix& shard, const Matrix& staged, const Matrix& whole) const {
  const Split split(whole.rows, world_.size);
  if (const Matrix own = staged.row_slice(split.range(world_.rank)); own != shard) copy_matrix(queue_, shard, own);
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::opening});
  // Each rank starts at a different peer, so that no link carries them all at once.
  for (int distance = whole == staged ? 1 : 0; distance < world_.size; ++distance) {
    const int peer = (world_.rank + distance) % world_.size;
    const Range rows = split.range(peer);
    copy_matrix(queue_, on_rank(staged.row_slice(rows), peer), whole.row_slice(rows), failure());
  }
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::closing});
}

void Exchange::reduce_scatter(const Matrix& staged, const Output& output) const {
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::opening});
  const Matrix own_rows = staged.row_slice(Split(staged.rows, world_.size).range(world_.rank));
  sum_heaps(
      queue_,
      {.world = world_.handle(), .own = own_rows, .output = output, .lanes_go_down = output.matrix.is_column_major()});
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::closing});
}

void Exchange::broadcast(const Matrix& staged, int root, const Matrix& to) const {
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::opening});
  copy_matrix(queue_, on_rank(staged, root), to, failure());
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::closing});
}

void Exchange::barrier() const { pass_barrier(world_, queue_, {call(0), Barrier::Kind::alone}); }

void Exchange::end() const {
  if (!queue_.device.is_cuda()) world_.check();
}

}  // namespace tileweft::detail
