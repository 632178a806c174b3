#include "comm/collectives/run_collective.hpp"

#include <algorithm>
#include <optional>

#include "comm/signature.hpp"
#include "copy/copy.hpp"

namespace tileweft::detail::comm {
namespace {

void launch_one_shot(const Collective& collective, const Exchange& exchange, const Queue& queue, int ranks,
                     std::int64_t bytes) {
  const auto packets = static_cast<int>(ceil_div(bytes, 8));
  queue.launch(collective_kernel("one_shot", collective.from.dtype),
               {std::min(ceil_div(packets, OneShotParams::packet_threads), queue.processors)},
               OneShotParams{exchange.call(0), collective.from, collective.to, packets, inbox_slot_packets(ranks)});
}

void launch_two_shot(const Collective& collective, const Exchange& exchange, const Queue& queue, int ranks) {
  constexpr std::int64_t most_blocks = 64;
  constexpr std::int64_t least_slot = TwoShotParams::threads;
  constexpr std::int64_t most_slot = 16 * least_slot;
  const Matrix& whole = collective.whole();
  const std::array sizes{whole.rows, whole.columns, ceil_div(Run::all_of(whole).count, 8)};
  const Cut cut{collective.cut, {sizes.at(static_cast<int>(collective.cut)), ranks}};
  const std::int64_t vectors = ceil_div(cut.piece(whole, 0).count * size_of(whole.dtype), 16);

  // The slots take a quarter of the free heap, if that is enough. Less room means fewer blocks and more rounds.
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

/// An unfused all-reduce or broadcast. The tensor is flattened, since each rank may view it as a different matrix.
void run_flat(const Collective& collective, const Exchange& exchange, const Queue& queue, int rank, int ranks) {
  const Matrix lines = flat_slots(collective.from.dtype, 1, Run::all_of(collective.from).count);
  const Matrix staged = exchange.in_heap(lines);
  if (collective.root < 0 || collective.root == rank)
    copy_matrix(queue, collective.from, dense_like(collective.from, staged.data));
  const Matrix result = dense_like(collective.to, staged.data);
  if (collective.root >= 0) return exchange.broadcast(result, collective.root, collective.to);
  const Matrix own = staged.row_slice(Split(staged.rows, ranks).range(rank));
  exchange.reduce_scatter(staged, Output(own));
  exchange.all_gather(own, staged, staged);
  copy_matrix(queue, result, collective.to, exchange.failure());
}

/// The shards of a collective, each packed without gaps into a slot of its own. In their own shape, narrow rows would
/// be padded to many times their size, and each batch would be a separate message.
class Shards {
 public:
  Shards(const Collective& collective, int ranks)
      : whole_(collective.whole()),
        cuts_rows_(collective.cut == Cut::Kind::rows),
        split_(cuts_rows_ ? whole_.rows : whole_.columns, ranks),
        ranks_(ranks) {}

  [[nodiscard]] Matrix of(int rank) const {
    return cuts_rows_ ? whole_.row_slice(split_.range(rank)) : whole_.column_slice(split_.range(rank));
  }
  [[nodiscard]] Matrix slots() const { return flat_slots(whole_.dtype, ranks_, Run::all_of(of(0)).count); }
  [[nodiscard]] Matrix slot(const Matrix& slots, int rank) const {
    return slots.row_slice(Split(slots.rows, ranks_).range(rank));
  }
  /// The shard of `rank`, as it lies in its slot.
  [[nodiscard]] Matrix in(const Matrix& slots, int rank) const { return dense_like(of(rank), slot(slots, rank).data); }

 private:
  Matrix whole_;
  bool cuts_rows_;
  Split<std::int64_t> split_;
  int ranks_;
};

void gather_shards(const Collective& collective, const Exchange& exchange, const Queue& queue, int rank, int ranks) {
  const Shards shards(collective, ranks);
  const Matrix staged = exchange.in_heap(shards.slots());
  copy_matrix(queue, collective.from, shards.in(staged, rank));
  exchange.all_gather(shards.slot(staged, rank), staged, staged);
  for (int peer = 0; peer < ranks; ++peer)
    copy_matrix(queue, shards.in(staged, peer), shards.of(peer), exchange.failure());
}

void sum_shards(const Collective& collective, const Exchange& exchange, const Queue& queue, int rank, int ranks) {
  const Shards shards(collective, ranks);
  const Matrix& to = collective.to;
  std::optional<Matrix> converted;
  if (to.dtype != collective.from.dtype)
    converted = exchange.after(shards.slots(), flat_slots(to.dtype, 1, Run::all_of(shards.of(0)).count));
  const Matrix staged = exchange.in_heap(shards.slots());
  const Matrix sum = converted.value_or(shards.slot(staged, rank));
  for (int peer = 0; peer < ranks; ++peer) copy_matrix(queue, shards.of(peer), shards.in(staged, peer));
  exchange.reduce_scatter(staged, Output(sum));
  copy_matrix(queue, dense_like(to, sum.data), to, exchange.failure());
}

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
  collective.operation == Operation::all_gather ? gather_shards(collective, exchange, queue, rank, ranks)
                                                : sum_shards(collective, exchange, queue, rank, ranks);
}

}  // namespace

void run_collective(const Collective& collective, const Exchange& exchange, const Queue& queue,
                    const WorldState& world) {
  runs_in_one_kernel(world) ? run_in_one_kernel(collective, exchange, queue, world.size)
                            : run_unfused(collective, exchange, queue, world.rank, world.size);
}

}  // namespace tileweft::detail::comm
