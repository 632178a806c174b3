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
  staged_ = std::max(staged_, bytes);
  return world_.segment(world_.rank).heap;
}

Matrix Exchange::after(const Matrix& first, const Matrix& layout) const {
  return layout.placed_at(stage(padded_bytes(first) + padded_bytes(layout)) + padded_bytes(first));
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
  has_met_domain_ = true;
  return {.world = world_.handle(), .operation = operation_, .signature = signature_, .steps = steps};
}

Matrix Exchange::on_rank(const Matrix& in_own_heap, int rank) const {
  return in_own_heap.placed_at(world_.segment(rank).heap + (in_own_heap.data - world_.segment(world_.rank).heap));
}

Exchange::DomainSlots Exchange::slots_for(const Matrix& layout) const {
  const std::size_t start = round_up(staged_, memory_alignment);
  const std::size_t bytes = world_.domains() * padded_bytes(layout);
  if (start + bytes <= world_.heap.staging_bytes()) return {{Memory(), stage(start + bytes) + start}, layout};
  WorkspaceLayout borrowed;
  borrowed.reserve(bytes);
  try {
    return {claim_workspace(name_of(operation_), borrowed, {}, queue_), layout};
  } catch (const Error&) {
    // The call is half enqueued, and the other ranks may have had the memory.
    world_.poison({Failure::Cause::abandoned, operation_, world_.rank, world_.rank, 0});
    throw;
  }
}

void Exchange::with_domain(const std::function<void()>& read) const {
  if (world_.nccl && world_.domain_size == 1) return read();
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::opening});
  read();
  pass_barrier(world_, queue_, {call(1), Barrier::Kind::closing});
}

void Exchange::with_rail(const std::function<void(Transfers&, int peer)>& list) const {
  if (!world_.nccl) return;
  // Every call begins in its domain. Otherwise ranks that make different calls could wait for each other in two places.
  if (world_.domain_size > 1 && !has_met_domain_) pass_barrier(world_, queue_, {call(0), Barrier::Kind::alone});
  Transfers transfers;
  for (int domain = 0; domain < world_.domains(); ++domain) {
    if (domain != world_.own_domain()) list(transfers, world_.on_rail(domain));
  }
  world_.nccl->exchange(queue_, call(0), transfers);
}

void Exchange::gather_rail(const std::function<Matrix(int rank)>& part) const {
  with_rail([&](Transfers& transfers, int peer) {
    add_rows(transfers, Way::send, peer, part(world_.rank));
    add_rows(transfers, Way::receive, peer, part(peer));
  });
}

void Exchange::gather_rows_of_rail(const Matrix& whole) const {
  gather_rail([&](int rank) { return whole.row_slice(Split(whole.rows, world_.size).range(rank)); });
}

void Exchange::gather_columns_of_rail(const Matrix& whole) const {
  if (!world_.nccl) return;
  const DomainSlots slots = slots_for(column_slot(whole, world_.size));
  const auto part = [&](int rank) { return whole.column_slice(Split(whole.columns, world_.size).range(rank)); };
  const auto slot = [&](int rank) { return slots[rank / world_.domain_size].column_slice({0, part(rank).columns}); };
  copy_matrix(queue_, part(world_.rank), slot(world_.rank));
  gather_rail(slot);
  for (int domain = 0; domain < world_.domains(); ++domain) {
    const int peer = world_.on_rail(domain);
    if (peer != world_.rank) copy_matrix(queue_, slot(peer), part(peer));
  }
}

void Exchange::all_gather(const Matrix& shard, const Matrix& staged, const Matrix& whole) const {
  const Split split(whole.rows, world_.size);
  const Matrix own = staged.row_slice(split.range(world_.rank));
  if (own != shard) copy_matrix(queue_, shard, own);
  gather_rows_of_rail(staged);
  with_domain([&] {
    // Each rank starts at a different peer, so that no link carries all ranks' traffic at once.
    for (int distance = whole == staged ? 1 : 0; distance < world_.size; ++distance) {
      const int peer = (world_.rank + distance) % world_.size;
      const Range rows = split.range(peer);
      copy_matrix(queue_, on_rank(staged.row_slice(rows), peer), whole.row_slice(rows), failure());
    }
  });
}

void Exchange::all_gather_columns(const Matrix& whole, bool has_own_domain) const {
  gather_rail([&](int rank) { return columns_of(whole, rank); });
  with_domain([&] {
    for (int distance = 0; distance < world_.size; ++distance) {
      const int peer = (world_.rank + distance) % world_.size;
      if (has_own_domain && peer / world_.domain_size == world_.own_domain()) continue;
      copy_matrix(queue_, on_rank(columns_of(whole, peer), peer),
                  whole.column_slice(Split(whole.columns, world_.size).range(peer)), failure());
    }
  });
}

void Exchange::sum_rail(const Matrix& slot, const std::function<Matrix(int rank)>& term_for,
                        const Output& output) const {
  const Matrix own = term_for(world_.rank);
  const DomainSlots slots = slots_for(slot);
  const auto term_of = [&](int domain) { return slots[domain].row_slice({0, own.rows}); };
  copy_matrix(queue_, own, term_of(world_.own_domain()));
  with_rail([&](Transfers& transfers, int peer) {
    add_rows(transfers, Way::send, peer, term_for(peer));
    add_rows(transfers, Way::receive, peer, term_of(peer / world_.domain_size));
  });
  sum_heaps(queue_, {world_.handle(), world_.domains(), term_of(0).row_slice({0, output.matrix.rows}),
                     static_cast<std::int64_t>(padded_bytes(slot)), output, output.matrix.is_column_major()});
}

void Exchange::sum_domains(const Matrix& whole, const std::function<void(std::span<const Output> sums)>& sum_domain,
                           const Output& output) const {
  Matrix wide = whole;
  if (wide.dtype != DType::i32) wide.dtype = DType::f32;
  const DomainSlots slots = slots_for(row_slot(wide, world_.size));
  std::vector<Output> sums;
  sums.reserve(world_.domains());
  for (int domain = 0; domain < world_.domains(); ++domain)
    sums.emplace_back(
        slots[domain].row_slice({0, Split(whole.rows, world_.size).range(world_.on_rail(domain)).size()}));
  sum_domain(sums);
  sum_rail(slots.layout, [&](int rank) { return sums[rank / world_.domain_size].matrix; }, output);
}

void Exchange::reduce_scatter(const Matrix& staged, const Output& output) const {
  const auto rows_of = [&](int rank) { return staged.row_slice(Split(staged.rows, world_.size).range(rank)); };
  const auto sum_domain = [&](std::span<const Output> sums) {
    with_domain([&] {
      for (int domain = 0; const Output& sum : sums) {
        sum_heaps(queue_, {world_.handle(), world_.domain_size,
                           rows_of(world_.on_rail(domain++)).row_slice({0, sum.matrix.rows}), 0, sum,
                           sum.matrix.is_column_major()});
      }
    });
  };
  if (!world_.nccl) return sum_domain({&output, 1});
  world_.domain_size == 1 ? sum_rail(row_slot(staged, world_.size), rows_of, output)
                          : sum_domains(staged, sum_domain, output);
}

void Exchange::all_reduce(const Matrix& staged, const Output& output) const {
  reduce_scatter(staged, output.row_slice(Split(staged.rows, world_.size).range(world_.rank)));
  share_sums(output.matrix);
}

void Exchange::share_sums(const Matrix& whole) const {
  all_gather(whole.row_slice(Split(whole.rows, world_.size).range(world_.rank)),
             in_heap(padded_matrix(whole.dtype, whole.batches, whole.rows, whole.columns)), whole);
}

void Exchange::broadcast(const Matrix& staged, int root, const Matrix& to) const {
  with_rail([&](Transfers& transfers, int peer) {
    const auto bytes = static_cast<std::size_t>(staged.batches * staged.rows * staged.columns * size_of(staged.dtype));
    if (bytes > 0 && (peer == root || world_.rank == root))
      transfers.push_back({peer == root ? Way::receive : Way::send, peer, {staged.data, bytes}});
  });
  with_domain([&] { copy_matrix(queue_, on_rank(staged, root), to, failure()); });
}

void Exchange::barrier() const {
  world_.nccl ? with_rail([](Transfers& /*transfers*/, int /*peer*/) {})
              : pass_barrier(world_, queue_, {call(0), Barrier::Kind::alone});
}

void Exchange::end() const {
  if (!queue_.device.is_cuda()) world_.check();
}

}  // namespace tileweft::detail::comm
