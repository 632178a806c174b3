#include "world/run_collective.hpp"

#include <algorithm>

#include "kernels/copy.hpp"
#include "world/signature.hpp"

namespace tileweft::detail {
namespace {

void launch_one_shot(const Collective& collective, const Exchange& exchange, const Queue& queue, int ranks,
                     std::int64_t bytes) {
  const auto packets = static_cast<int>(ceil_div(bytes, 8));
  queue.launch(collective_kernel("one_shot", collective.from.dtype),
               {std::min(ceil_div(packets, OneShotParams::packet_threads), queue.processors)},
               OneShotParams{exchange.call(0), collective.from, collective.to, packets, inbox_packets / 2 / ranks});
}

void launch_two_shot(const Collective& collective, const Exchange& exchange, const Queue& queue, int ranks) {
  constexpr std::int64_t most_blocks = 64;
  constexpr std::int64_t least_slot = TwoShotParams::threads;
  constexpr std::int64_t most_slot = 16 * least_slot;
  const Matrix& whole = collective.whole();
  const std::array sizes{whole.rows, whole.columns, ceil_div(Run::all_of(whole).count, 8)};
  const Cut cut{collective.cut, {sizes.at(static_cast<int>(collective.cut)), ranks}};
  const std::int64_t vectors = ceil_div(cut.piece(whole, 0).count * size_of(whole.dtype), 16);

  // It takes a quarter of the room, if that will do. Less means fewer blocks and more rounds.
  const std::int64_t vector_bytes = std::int64_t{2} * ranks * 16;
  const std::int64_t least = std::min(vectors, least_slot);
  const std::int64_t room =
      std::max(static_cast<std::int64_t>(exchange.room(least * vector_bytes)) / 4 / vector_bytes, least);
  const auto blocks = static_cast<int>(
      std::min({most_blocks, std::int64_t{queue.processors}, ceil_div(vectors, least_slot), room / least}));
  const std::int64_t slot = std::min({most_slot, ceil_div(vectors, blocks), room / blocks});
  static_cast<void>(exchange.in_heap(padded_matrix(DType::f32, 1, blocks * slot * ranks, 8)));

  const auto rounds = static_cast<int>(ceil_div(vectors, blocks * slot));
  Call call = exchange.call(2 * rounds);
  call.signature = signature_of(call.signature, {blocks, slot});
  queue.launch(collective_kernel("two_shot", whole.dtype), {blocks},
               TwoShotParams{.call = call,
                             .from = collective.from,
                             .to = collective.to,
                             .cut = cut,
                             .scatters = collective.operation != Operation::all_gather,
                             .gathers = collective.operation != Operation::reduce_scatter,
                             .root = collective.root,
                             .slot_vectors = static_cast<int>(slot),
                             .rounds = rounds});
}

/// A matrix of this shape, with no gaps, at that address.
Matrix dense_like(const Matrix& matrix, std::byte* data) {
  return {data,           matrix.dtype,
          matrix.batches, matrix.rows,
          matrix.columns, matrix.batches == 1 ? 0 : matrix.rows * matrix.columns,
          matrix.columns, 1};
}

/// For a tensor that each rank may have viewed as a matrix of another shape.
void run_flat(const Collective& collective, const Exchange& exchange, const Queue& queue, int rank, int ranks) {
  constexpr std::int64_t line = 256;
  const Matrix lines =
      padded_matrix(collective.from.dtype, 1, ceil_div(Run::all_of(collective.from).count, line), line);
  const Matrix staged = collective.root < 0 ? exchange.as_term(lines) : exchange.in_heap(lines);
  if (collective.root < 0 || collective.root == rank)
    copy_matrix(queue, collective.from, dense_like(collective.from, staged.data));
  const Matrix result = dense_like(collective.to, staged.data);
  if (collective.root >= 0) return exchange.broadcast(result, collective.root, collective.to);
  const Matrix own = staged.row_slice(Split(staged.rows, ranks).range(rank));
  exchange.reduce_scatter(staged, Output(own));
  exchange.all_gather(own, staged, staged);
  copy_matrix(queue, result, collective.to, exchange.failure());
}

}  // namespace

void run_in_one_kernel(const Collective& collective, const Exchange& exchange, const Queue& queue, int ranks) {
  const std::int64_t bytes = Run::all_of(collective.whole()).count * size_of(collective.whole().dtype);
  if (bytes == 0) return exchange.barrier();
  const bool is_small = bytes <= most_one_shot_bytes(ranks);
  const bool is_one_shot = collective.algorithm == AllReduceAlgorithm::automatic
                               ? collective.operation == Operation::all_reduce && is_small
                               : collective.algorithm == AllReduceAlgorithm::one_shot;
  is_one_shot ? launch_one_shot(collective, exchange, queue, ranks, bytes)
              : launch_two_shot(collective, exchange, queue, ranks);
}

void run_unfused(const Collective& collective, const Exchange& exchange, const Queue& queue, int rank, int ranks) {
  if (collective.cut == Cut::Kind::octets) return run_flat(collective, exchange, queue, rank, ranks);
  const auto turned = [&](const Matrix& matrix) {
    return collective.cut == Cut::Kind::columns ? matrix.transposed() : matrix;
  };
  const Matrix whole = turned(collective.whole());
  const Matrix layout = padded_matrix(whole.dtype, whole.batches, whole.rows, whole.columns);
  if (collective.operation == Operation::all_gather)
    return exchange.all_gather(turned(collective.from), exchange.in_heap(layout), whole);
  const Matrix staged = exchange.as_term(layout);
  copy_matrix(queue, whole, staged);
  exchange.reduce_scatter(staged, Output(turned(collective.to)));
}

}  // namespace tileweft::detail
