#include "distributed/gemm/scatter/plan.hpp"

#include <algorithm>
#include <cmath>

namespace tileweft::detail::distributed {
namespace {

/// In one shot each rank reads P - 1 whole remote terms, and in two shots less than 2. One shot is quicker while its
/// extra bytes are fewer than a link carries during the second shot's signal.
Strategy quicker_sum(const Matrix& product, int ranks) {
  const bool is_short = ranks <= 2 || padded_bytes(product) <= (std::size_t{1} << 20U) / (ranks - 2);
  return is_short ? Strategy::one_shot : Strategy::two_shot;
}

}  // namespace

DType partial_type(DType result, bool f32_partials, Strategy strategy) {
  // A term in f16 could overflow where the sum does not. bf16 has the range of f32.
  const bool widens = result == DType::f16 || f32_partials || strategy == Strategy::atomic;
  return widens && result != DType::i32 ? DType::f32 : result;
}

ScatterPlan::ScatterPlan(const Arguments& arguments, comm::WorldState& world, const Queue& queue,
                         const ScatterProblem& problem, WorkspaceLayout& workspace)
    : world_(world),
      queue_(queue),
      problem_(problem),
      ranks_(problem.is_within_domain ? world.domain_size : world.size),
      rank_(world.rank % ranks_),
      strategy_(problem.strategy) {
  const Matrix& product = problem.product;
  dense::require_few_tiles(arguments, product.batches, product.rows, product.columns);
  // Across domains, what counts is the size of a step, and the steps of a call that is fused are fused too.
  const Matrix computed = problem.operation == Operation::gemm_all_scatter
                              ? comm::column_slot(product, ranks_)
                              : comm::row_slot(product, ranks_ / world.domain_size);
  route_ = choose_route(arguments, world, problem.operation, strategy_,
                        !problem.is_within_domain && (!problem.operand_type || is_small(computed, queue)));
  if (route_ == Route::fused && product.empty()) route_ = Route::two_kernels;
  if (route_ == Route::two_kernels && spans_domains()) route_ = Route::unfused;
  choose_task();
  if (route_ < Route::two_kernels) return;
  choose_shape();
  if (world.link == Link::host && strategy_ != Strategy::fused) term_at_ = workspace.reserve(padded_bytes(slot()));
}

void ScatterPlan::choose_task() {
  using enum Strategy;
  // A store to host memory stalls the warp that makes it, so there communication warps make it, not the epilogue.
  const bool may_push = world_.link == Link::direct && route_ == Route::fused;
  const bool chooses = strategy_ == automatic && route_ >= Route::two_kernels;
  if (problem_.operation == Operation::gemm_reduce_scatter) {
    task_ = Task::sum_shard;
    if (chooses && may_push) strategy_ = fused;
    pushes_ = strategy_ == fused;
  } else if (problem_.operation == Operation::gemm_all_scatter) {
    task_ = Task::join;
    if (chooses && route_ == Route::two_kernels) strategy_ = bulk_synchronous;
    // The default pulls. Pushing stores each tile P times at once, which takes 5% longer on 8 ranks.
    pushes_ = strategy_ == fused || (may_push && !chooses);
  } else {
    if (chooses) strategy_ = quicker_sum(problem_.product, ranks_);
    if (strategy_ != one_shot) task_ = strategy_ == atomic ? Task::copy_total : Task::sum_part;
  }
  pushes_ = pushes_ && route_ == Route::fused;
}

void ScatterPlan::choose_shape() {
  const Matrix term = task_ == Task::join ? slot() : problem_.product;
  const int warps = queue_.processors * CommKernel::warps;
  // A warp needs 16 rows to fill the memory sectors of a transposed output.
  int least_rows = problem_.is_transposed ? 16 : 1;
  if (route_ == Route::fused) {
    const auto padded = [&](int tile) { return round_up(term.columns, tile); };
    tile_columns_ = fused_tiling(queue_.tier()).columns;
    if (queue_.capabilities().has_wgmma && size_of(problem_.operand_type.value_or(DType::f32)) == 2 &&
        100 * padded(ScatterParams::narrow_columns) < 92 * padded(tile_columns_))
      tile_columns_ = ScatterParams::narrow_columns;
    clusters_ = wide_clusters(queue_.processors);
    const bool sets_aside = strategy_ == Strategy::specialized || strategy_ == Strategy::producer_consumer;
    if (sets_aside && clusters_ > 1) comm_clusters_ = std::max(clusters_ / 16, 1);
    clusters_ -= comm_clusters_;
    least_rows = Hopper::warp_rows;
  }
  const std::int64_t row_pieces = term.batches * term.rows * ceil_div(term.columns, tile_columns_);
  // Each chunk costs the GEMM some cycles, but on a slow link large chunks make the last ones land late.
  chunk_rows_ = world_.link == Link::direct ? Hopper::rows : Hopper::rows / 2;
  while (chunk_rows_ > least_rows && row_pieces < std::int64_t{chunk_rows_} * warps) chunk_rows_ /= 2;
}

Matrix ScatterPlan::slot() const {
  if (task_ == Task::join) return comm::column_slot(problem_.product, ranks_);
  return comm::row_slot(problem_.product, pushes_ ? ranks_ : 1);
}

Output ScatterPlan::term_at(std::byte* data) const {
  if (route_ == Route::local) return problem_.output;
  Output term(slot().placed_at(data));
  // If a slot holds only one shard, the epilogue finds the slot for each row.
  term.matrix.rows = problem_.product.rows;
  if (task_ != Task::join) return term;
  term.matrix.columns = problem_.output.matrix.columns;
  term.addend_count = problem_.output.addend_count;
  term.addends = problem_.output.addends;
  return term;
}

Schedule ScatterPlan::schedule(std::int64_t depth) const {
  const Matrix& product = problem_.product;
  // A product that is only a little wider than a square of clusters is better as one swizzle group than as two.
  const auto across = static_cast<int>(ceil_div(slot().columns, tile_columns_));
  const SwizzleGroups swizzle_groups{
      .of_rows = false, .width = across <= 1.5 * std::sqrt(clusters_) ? across : even_swizzle_width(clusters_, -1)};
  Schedule schedule = plan_schedule({.columns = tile_columns_, .down = wide_tiling.down}, product.batches, product.rows,
                                    slot().columns, depth, swizzle_groups, clusters_);
  schedule.halved_tiles = 0;
  return schedule;
}

std::byte* ScatterPlan::stage(const comm::Exchange& exchange) const {
  if (route_ == Route::local) return nullptr;
  const Matrix& product = problem_.product;
  if (task_ == Task::join && (route_ == Route::unfused || goes_by_domain())) return exchange.own_columns(product).data;
  if (route_ == Route::unfused) return exchange.in_heap(slot()).data;
  // No step needs more than this.
  if (goes_by_domain()) return exchange.stage(ranks_ * padded_bytes(comm::row_slot(product, ranks_)));
  const std::size_t bytes = padded_bytes(slot());
  return pushes_ ? exchange.stage(ranks_ * bytes) + rank_ * bytes : exchange.stage(bytes);
}

ScatterProtocol ScatterPlan::set_up(const comm::Exchange& exchange, std::byte* own) const {
  const Matrix& product = problem_.product;
  const Output output = task_ == Task::join ? Output(problem_.joined) : problem_.output;
  ScatterProtocol protocol{.task = task_,
                           .pushes = pushes_,
                           .rows = static_cast<int>(product.rows),
                           .split = {static_cast<int>(task_ == Task::join ? product.columns : product.rows), ranks_},
                           .slot = slot().placed_at(world_.segment(rank_).heap),
                           .slot_bytes = static_cast<std::int64_t>(padded_bytes(slot())),
                           .own = own,
                           .output = output,
                           .lanes_go_down = output.matrix.is_column_major(),
                           .sums_plainly = output.aligned && output.addend_count == 0 &&
                                           output.matrix.dtype == product.dtype && size_of(product.dtype) == 2,
                           .chunk_rows = chunk_rows_,
                           .tile_columns = tile_columns_,
                           .clusters = clusters_};
  if (!product.empty()) {
    if (route_ == Route::fused) protocol.cluster_tiles = schedule(0).order;
    // Chunks are numbered in the order in which their tiles are finished.
    const auto tiles_across = static_cast<int>(ceil_div(protocol.slot.columns, tile_columns_));
    protocol.chunks = {
        .batches = static_cast<int>(product.batches),
        .banded = {tiles_across},
        .along = {ceil_div(protocol.rows, chunk_rows_)},
        .bands_of_rows = false,
        .swizzle_width = route_ == Route::fused ? protocol.cluster_tiles.swizzle_width : Divisor(tiles_across)};
  }
  const int count = protocol.chunks.count();
  const bool sends = term_at_ || (pushes_ && strategy_ != Strategy::fused);
  protocol.transfer.chunks = {sends ? count : 0, count, task_ == Task::sum_part ? count : 0};
  open_transfer(protocol.transfer, world_, exchange, ceil_div(protocol.cluster_tiles.count(), std::max(clusters_, 1)));
  return protocol;
}

std::unique_ptr<const comm::Exchange> ScatterPlan::open() const {
  const Matrix& product = problem_.product;
  const std::initializer_list<std::int64_t> facts{static_cast<int>(route_),
                                                  static_cast<int>(strategy_),
                                                  problem_.is_transposed ? 1 : 0,
                                                  static_cast<int>(product.dtype),
                                                  static_cast<int>(problem_.output.matrix.dtype),
                                                  product.batches,
                                                  product.rows,
                                                  product.columns,
                                                  tile_columns_,
                                                  chunk_rows_,
                                                  clusters_};
  auto exchange = std::make_unique<const comm::Exchange>(world_, problem_.operation, queue_, facts);
  static_cast<void>(stage(*exchange));
  return exchange;
}

void ScatterPlan::run(const comm::Exchange& exchange, std::byte* workspace, const GemmLaunchers& launchers) const {
  std::byte* const in_heap = stage(exchange);
  std::byte* const own = term_at_ ? workspace + *term_at_ : in_heap;
  if (route_ == Route::fused) {
    run_fused(set_up(exchange, own), workspace, launchers);
  } else {
    launchers.alone(term_at(own), workspace);
  }
  if (route_ == Route::unfused) finish_unfused(exchange, term_at(own).matrix);
  if (route_ == Route::two_kernels) {
    ScatterProtocol protocol = set_up(exchange, own);
    const Grid grid = comm_grid(protocol.transfer, queue_);
    protocol.transfer.blocks = grid.blocks;
    queue_.launch(CommKernel::name(ScatterProtocol::kernel, queue_.tier()), grid, protocol);
  }
}

void ScatterPlan::run_fused(ScatterProtocol protocol, std::byte* workspace, const GemmLaunchers& launchers) const {
  using Destination = ScatterParams::Destination;
  constexpr int cluster_blocks = wide_tiling.cluster_blocks();
  TransferParams& transfer = protocol.transfer;
  transfer.blocks = (clusters_ + comm_clusters_) * cluster_blocks;
  // Without programmatic dependent launch (PDL), the communication blocks join the GEMM's grid, as for `specialized`.
  transfer.runs_beside =
      strategy_ == Strategy::producer_consumer && comm_clusters_ > 0 && queue_.capabilities().has_pdl;
  if (comm_clusters_ == 0) {
    const Receiving summing = task_ == Task::sum_shard ? Receiving::sums_shard : Receiving::sums;
    assign_spare_warps(transfer, world_, transfer.blocks * (Hopper::comm_warps - 1),
                       task_ == Task::join ? Receiving::copies : summing);
  } else if (!transfer.runs_beside && world_.link == Link::direct) {
    transfer.assisted_phase = transfer.first_phase();
  }

  ScatterParams params{.mainloop = {},
                       .alpha = 1,
                       .term = term_at(protocol.own),
                       .destination = Destination::keeps,
                       .protocol = protocol};
  if (strategy_ == Strategy::fused)
    params.destination = task_ == Task::join ? Destination::pushes_to_all : Destination::pushes_to_owners;
  if (strategy_ == Strategy::atomic) {
    params.destination = Destination::adds_to_all;
    driver::fill(queue_.device.index, protocol.own, std::byte{0}, protocol.slot_bytes, queue_.stream);
  }
  launchers.fused(params, {transfer.runs_beside ? clusters_ * cluster_blocks : transfer.blocks, cluster_blocks},
                  workspace);
  if (!transfer.runs_beside) return;
  // The two kernels together fit this rank's SMs, so starting early by PDL cannot take another rank's SMs.
  Queue beside = queue_;
  beside.allows_dependents = true;
  beside.launch(CommKernel::name(ScatterProtocol::kernel, queue_.tier()),
                {comm_clusters_ * cluster_blocks, cluster_blocks, true}, protocol);
}

void ScatterPlan::finish_unfused(const comm::Exchange& exchange, const Matrix& term) const {
  if (task_ == Task::join) return exchange.all_gather_columns(problem_.joined);
  task_ == Task::sum_shard ? exchange.reduce_scatter(term, problem_.output)
                           : exchange.all_reduce(term, problem_.output);
}

}  // namespace tileweft::detail::distributed
