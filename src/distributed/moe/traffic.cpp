#include "distributed/moe/traffic.hpp"

#include "copy/copy.hpp"
#include "distributed/moe/params.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::distributed {

using grouped::Scratch;

void Traffic::run(comm::WorldState& world, const TrafficShape& shape, const Launch& launch, const Steps& steps) {
  const Queue queue = world.queue(shape.operation, launch);
  const comm::Exchange exchange(
      world, shape.operation, queue,
      {static_cast<int>(shape.dtype), shape.hidden, shape.max_tokens, shape.own.top_k(), shape.own.all_experts});
  Scratch::run(name_of(shape.operation), queue, launch.workspace, [&](Scratch& scratch) {
    Traffic traffic(scratch, world, shape, scratch.is_rehearsal() ? nullptr : &exchange);
    static_cast<void>(exchange.stage(traffic.heap_bytes_));
    traffic.stage_routes();
    steps(scratch, traffic);
  });
  exchange.end();
}

std::size_t Traffic::workspace_bytes(const comm::WorldState& world, const TrafficShape& shape, const Steps& steps) {
  return Scratch::bytes_for(world.queue(shape.operation, {}), [&](Scratch& scratch) {
    Traffic traffic(scratch, world, shape, nullptr);
    steps(scratch, traffic);
  });
}

Traffic::Traffic(Scratch& scratch, const comm::WorldState& world, const TrafficShape& shape,
                 const comm::Exchange* exchange)
    : scratch_(scratch),
      world_(world),
      shape_(shape),
      exchange_(exchange),
      slots_(shape.own),
      returned_rows_(scratch.take<int>(shape.own.count())) {
  const std::int64_t top_k = shape.own.top_k();
  const std::int64_t all_tokens = std::int64_t{world.size} * shape.max_tokens;
  const auto in_heap = [&](DType dtype, std::int64_t rows, std::int64_t columns) {
    const Matrix placed =
        padded_matrix(dtype, 1, rows, columns).placed_at(world.segment(world.rank).heap + heap_bytes_);
    heap_bytes_ += round_up(padded_bytes(placed), memory_alignment);
    return placed;
  };
  table_ = in_heap(DType::i32, all_tokens, 2 * top_k);
  tokens_ = in_heap(shape.dtype, is_sparse() ? shape.max_tokens : all_tokens, shape.hidden);
  const bool has_returns = is_sparse() && shape.operation != Operation::dispatch;
  returned_ = in_heap(shape.dtype, shape.max_tokens * top_k, has_returns ? shape.hidden : 0);
  routes_ = scratch.place(table_);
  slots_.ids = routes_.column_slice({0, top_k});
  slots_.weights = shape.operation == Operation::parallel_experts ? routes_.column_slice({top_k, 2 * top_k}) : Matrix{};
  slots_.weights.dtype = DType::f32;
}

Matrix Traffic::own_part(const Matrix& whole) const {
  const std::int64_t first = std::int64_t{world_.rank} * shape_.max_tokens;
  return whole.row_slice({first, first + shape_.max_tokens});
}

void Traffic::launch(const char* kernel, std::int64_t items, const auto& params) const {
  if (exchange_ == nullptr || items == 0) return;
  Grid grid = StreamingKernel::grid_for(ceil_div(items, StreamingKernel::threads), scratch_.queue());
  grid.dependent = true;
  scratch_.queue().launch(kernel, grid, params);
}

void Traffic::stage_routes() const {
  const StageRoutesParams params{shape_.own, own_part(table_), returned_rows_};
  const int count = shape_.max_tokens * shape_.own.top_k();
  if (scratch_.is_on_gpu()) return launch("stage_routes", count, params);
  const Matrix& weights = shape_.own.weights;
  for (int number = 0; number < count && exchange_ != nullptr; ++number)
    params.write(number, [&](int token, int slot) { return load_element(weights.at(0, token, slot), weights.dtype); });
}

Matrix Traffic::offer(const Matrix& x) {
  if (exchange_ != nullptr)
    copy_matrix(scratch_.queue(), x, (is_sparse() ? tokens_ : own_part(tokens_)).row_slice({0, x.rows}));
  return scratch_.matrix(shape_.dtype, table_.rows, shape_.hidden);
}

void Traffic::gather(const Matrix& arriving) const {
  if (exchange_ == nullptr) return;
  exchange_->all_gather(own_part(table_), table_, routes_);
  if (arriving.data != nullptr) exchange_->all_gather(own_part(tokens_), tokens_, arriving);
}

void Traffic::reduce(const Output& y) const {
  if (exchange_ != nullptr) exchange_->reduce_scatter(tokens_, y);
}

void Traffic::with_peers(int tile_rows, const std::function<void(const moe::Sorting&, const moe::Travel&)>& move) {
  const auto steps = [&] {
    const int count = slots_.count();
    launch("collect_ids", count, CollectIdsParams{world_.handle(), table_, slots_.ids});
    // The first wave of tiles waits for all rows of the first band, so bands are short.
    constexpr int band_tiles = 4;
    const moe::Sorting sorting = moe::sort_slots(scratch_, slots_, tile_rows, band_tiles);
    const AddressRowsParams params{world_.handle(),
                                   tokens_,
                                   returned_,
                                   slots_.top_k(),
                                   sorting.row_of_slot,
                                   scratch_.take<std::byte*>(count),
                                   scratch_.take<std::byte*>(count),
                                   scratch_.take<int>(slots_.tokens())};
    launch("address_rows", count, params);
    move(sorting, {{params.sources, sorting.rows()}, params.arrived, {params.targets, sorting.rows()}});
  };
  exchange_ == nullptr ? steps() : exchange_->with_domain(steps);
}

void Traffic::sum_returned(const Output& y) const {
  run_step(scratch_, moe::CombineParams{shape_.own, returned_rows_, returned_, y});
  spoil_if_failed(y.matrix);
}

void Traffic::spoil_if_failed(const Matrix& result) const {
  if (exchange_ != nullptr) copy_matrix(scratch_.queue(), result, result, exchange_->failure());
}

}  // namespace tileweft::detail::distributed
