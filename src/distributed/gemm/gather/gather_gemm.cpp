#include <algorithm>
#include <optional>

#include "comm/collectives/exchange.hpp"
#include "copy/copy.hpp"
#include "distributed/common/route.hpp"
#include "distributed/gemm/gather/params.hpp"
#include "gemm/dense/plan.hpp"
#include "planning/mainloop_setup.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace detail::distributed {
namespace {

/// The rows in a chunk. Chunks have 32 KiB, or as little as 2 KiB if there would not be a chunk for each warp. A tile
/// waits for all chunks that hold its rows, so long rows still go four at a time.
int chunk_rows_for(const GatherProtocol& protocol, const comm::WorldState& world) {
  const Matrix& whole = protocol.whole;
  const std::int64_t row_bytes = (protocol.splits_k ? protocol.split.longest() : whole.columns) * size_of(whole.dtype);
  const std::int64_t share = static_cast<std::int64_t>(padded_bytes(whole)) / world.processors / CommKernel::warps;
  const std::int64_t least = share > 4 * row_bytes ? 4 : 1;
  return static_cast<int>(
      std::clamp<std::int64_t>(std::clamp<std::int64_t>(share, 2 << 10, 32 << 10) / row_bytes, least, Hopper::rows));
}

/// An all-gather GEMM, checked and planned. The problem is transposed if necessary, so that `a` is the gathered
/// operand.
class GatherCall {
 public:
  GatherCall(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
             const AllGatherGemmOptions& options, const Launch& launch)
      : GatherCall(world, Operation::all_gather_gemm, options.gather, options.strategy, launch) {
    Arguments arguments(name_of(operation_), world_.device, "the world");
    problem_ = check_and_transpose(arguments, a, b, d, local_options(options), operand_);
    if (problem_.a.rows != own_range().size()) {
      arguments.reject("{} has {} rows, but rank {}'s shard of d's {} {} is {}", operand_ == Operand::a ? "a" : "b",
                       problem_.a.rows, world_.rank, split_size(), operand_ == Operand::a ? "rows" : "columns",
                       own_range().size());
    }
    plan(arguments, operand_ == Operand::a ? a : b, options.gathered, launch);
  }

  GatherCall(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
             const AllGatherKGemmOptions& options, const Launch& launch)
      : GatherCall(world, Operation::all_gather_k_gemm, Operand::a, options.strategy, launch) {
    Arguments arguments(name_of(operation_), world_.device, "the world");
    problem_ = dense::check_tensors(arguments, a, b, d, local_options(options));
    dense::require_rows_match(arguments, problem_);
    dense::require_columns_match(arguments, problem_);
    if (problem_.a.columns != own_range().size()) {
      arguments.reject("a has {} columns, but rank {}'s shard of b's {} is {}", problem_.a.columns, world_.rank,
                       split_size(), own_range().size());
    }
    plan(arguments, a, options.gathered, launch);
  }

  [[nodiscard]] Needs needs() const { return {workspace_.bytes(), plan_.kernel}; }

  void run(Workspace given) {
    Matrix& whole = problem_.a;
    // The other ranks cannot tell `two_kernels` from `fused`, so the ranks need not agree on that.
    const comm::Exchange exchange(
        world_, operation_, queue_,
        {static_cast<int>(std::min(route_, Route::two_kernels)), static_cast<int>(operand_),
         static_cast<int>(whole.dtype), whole.batches, whole.rows, whole.columns, strategy_ == Strategy::push ? 1 : 0});
    const bool uses_slots = route_ == Route::unfused && splits_k();
    Matrix staged = whole;
    if (route_ != Route::local) staged = uses_slots ? exchange.own_columns(whole) : exchange.in_heap(whole);
    const Memory workspace = claim_workspace(name_of(operation_), workspace_, given, queue_);
    whole.data = copy_at_ ? workspace.get() + *copy_at_ : staged.data;

    if (uses_slots) {
      copy_matrix(queue_, shard_, staged);
      exchange.all_gather_columns(whole);
    } else if (route_ == Route::unfused) {
      exchange.all_gather(shard_, staged, whole);
    } else if (route_ != Route::local) {
      copy_matrix(queue_, shard_, splits_k() ? whole.column_slice(own_range()) : whole.row_slice(own_range()));
      splits_k() ? exchange.gather_columns_of_rail(whole) : exchange.gather_rows_of_rail(whole);
      launch_comm_kernel(exchange, workspace.get());
    }
    if (route_ != Route::fused) dense::run_gemm(queue_, plan_, problem_, workspace.get());
    // An i8 operand has no NaN through which a failure could reach `d`.
    if (whole.dtype == DType::i8 && (route_ == Route::two_kernels || route_ == Route::unfused))
      copy_matrix(queue_, problem_.d(), problem_.d(), exchange.failure());
    if (gathered_) copy_matrix(queue_, whole, *gathered_, exchange.failure());
    exchange.end();
  }

 private:
  GatherCall(const World& world, Operation operation, Operand operand, Strategy strategy, const Launch& launch)
      : world_(comm::WorldState::of(world)),
        operation_(operation),
        operand_(operand),
        strategy_(strategy),
        queue_(world_.queue(operation, launch)) {}

  [[nodiscard]] bool splits_k() const { return operation_ == Operation::all_gather_k_gemm; }
  [[nodiscard]] std::int64_t split_size() const { return splits_k() ? problem_.b.columns : problem_.d().rows; }
  [[nodiscard]] Range own_range() const { return shard_range(split_size(), world_.rank, world_.size); }

  void check_gathered(Arguments& arguments, const Tensor& gathered, const ConstTensor& shard) {
    gathered_ = arguments.any_matrix("gathered", gathered, true);
    Dims expected = shard.sizes;
    expected[splits_k() ? -1 : -2] = split_size();
    if (gathered.sizes != expected || gathered.dtype != shard.dtype) {
      arguments.reject(gathered.sizes == expected ? ErrorKind::wrong_type : ErrorKind::invalid_argument,
                       "gathered is {} {}, but must be {} {}", name_of(gathered.dtype), shape_text(gathered.sizes),
                       name_of(shard.dtype), shape_text(expected));
    }
  }

  void plan(Arguments& arguments, const ConstTensor& shard, const std::optional<Tensor>& gathered,
            const Launch& launch) {
    shard_ = problem_.a;
    if (gathered) check_gathered(arguments, *gathered, shard);
    arguments.workspace(launch.workspace);
    route_ = choose_route(arguments, world_, operation_, strategy_, is_small(problem_.d(), queue_));
    if (route_ == Route::fused && problem_.d().empty()) route_ = Route::two_kernels;
    if (route_ != Route::local) {
      problem_.a = padded_matrix(shard_.dtype, shard_.batches, problem_.d().rows, problem_.b.columns);
      const bool is_far = world_.device.is_cuda() && world_.link == Link::host;
      if (is_far || (route_ == Route::unfused && splits_k())) copy_at_ = workspace_.reserve(padded_bytes(problem_.a));
    }
    if (route_ >= Route::two_kernels) plan_chunks(arguments);
    if (route_ == Route::fused) {
      plan_fused();
    } else {
      plan_ = dense::plan_gemm(problem_, queue_, workspace_);
    }
  }

  void plan_chunks(const Arguments& arguments) {
    const Matrix& whole = problem_.a;
    protocol_ = {.whole = whole,
                 .rank = world_.rank,
                 .ranks = world_.size,
                 .split = {static_cast<int>(split_size()), world_.size},
                 .splits_k = splits_k(),
                 .pulls = strategy_ != Strategy::push || world_.nccl};
    if (whole.empty() || world_.size == 1) return;
    protocol_.chunk_rows = chunk_rows_for(protocol_, world_);
    protocol_.row_blocks =
        static_cast<int>(ceil_div(splits_k() ? whole.rows : protocol_.split.longest(), protocol_.chunk_rows));
    const std::int64_t row_blocks = whole.batches * protocol_.row_blocks;
    if (row_blocks > max_cluster_tiles / world_.size)
      arguments.reject("{} batches over {} ranks are more than one call can send", whole.batches, world_.size);
    const auto to_all = static_cast<int>(row_blocks) * (world_.size - 1);
    const int to_heap = copy_at_ ? static_cast<int>(row_blocks) : 0;
    protocol_.transfer.chunks = {protocol_.pulls ? to_heap : to_all, protocol_.pulls || copy_at_ ? to_all : 0};
  }

  void plan_fused() {
    const int clusters = wide_clusters(queue_.processors);
    const Tiling tiling = fused_tiling(queue_.tier());
    plan_.transposed = problem_.d().is_column_major();
    const dense::GemmProblem oriented = plan_.transposed ? problem_.transposed() : problem_;
    // The gathered rows are cut into swizzle groups, starting at this rank's shard, so that the shards are needed one
    // after another.
    Schedule schedule =
        plan_schedule(tiling, oriented.d().batches, oriented.a.rows, oriented.b.rows, depth_of(oriented.a),
                      {.of_rows = !plan_.transposed, .width = even_swizzle_width(clusters, 1)}, clusters);
    if (!splits_k())
      schedule.order.banded.start_from(static_cast<int>(own_range().begin),
                                       plan_.transposed ? tiling.cluster_columns() : tiling.cluster_rows());
    plan_.mainloop = plan_mainloop(oriented.a, oriented.b, schedule, workspace_, tiling != wide_tiling);
    plan_.kernel = plan_.mainloop.kernel(GatherParams::name, queue_.tier());
  }

  /// Launches the communication kernel, or the fused GEMM that contains the communication warps.
  void launch_comm_kernel(const comm::Exchange& exchange, std::byte* workspace) {
    TransferParams& transfer = protocol_.transfer;
    const Grid grid = route_ == Route::fused ? plan_.mainloop.grid() : comm_grid(transfer, queue_);
    protocol_.whole = problem_.a;
    open_transfer(transfer, world_, exchange);
    transfer.blocks = grid.blocks;
    if (route_ == Route::two_kernels)
      return queue_.launch(CommKernel::name(GatherProtocol::kernel, queue_.tier()), grid, protocol_);

    assign_spare_warps(transfer, world_, grid.blocks * Hopper::comm_warps, Receiving::copies);
    const dense::GemmProblem oriented = plan_.transposed ? problem_.transposed() : problem_;
    queue_.launch(plan_.kernel, grid,
                  GatherParams{.mainloop = set_up_mainloop(queue_, plan_.mainloop, oriented.a, oriented.b,
                                                           oriented.d().dtype, workspace),
                               .store = set_up_store(queue_, plan_.mainloop, oriented.output, oriented.alpha),
                               .protocol = protocol_,
                               .gathers_a = !plan_.transposed});
  }

  comm::WorldState& world_;
  Operation operation_;
  Operand operand_;
  Strategy strategy_;
  Queue queue_;
  dense::GemmProblem problem_;  ///< After `plan`, its `a` is the whole operand and not the shard.
  Matrix shard_;
  std::optional<Matrix> gathered_;
  Route route_ = Route::local;
  WorkspaceLayout workspace_;
  std::optional<std::size_t> copy_at_;  ///< The whole operand's offset in the workspace, if it is not in the heap.
  dense::GemmPlan plan_;
  GatherProtocol protocol_{};
};

}  // namespace

Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const std::variant<AllGatherGemmOptions, AllGatherKGemmOptions>& options) {
  return needs_of([&](const Launch& launch) {
    return std::visit([&](const auto& given) { return GatherCall(world, a, b, d, given, launch).needs(); }, options);
  });
}

}  // namespace detail::distributed

void all_gather_gemm(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                     const AllGatherGemmOptions& options, const Launch& launch) {
  detail::distributed::GatherCall(world, a, b, d, options, launch).run(launch.workspace);
}

void all_gather_k_gemm(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                       const AllGatherKGemmOptions& options, const Launch& launch) {
  detail::distributed::GatherCall(world, a, b, d, options, launch).run(launch.workspace);
}

std::size_t all_gather_gemm_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                            const Tensor& d, const AllGatherGemmOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

std::size_t all_gather_k_gemm_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                              const Tensor& d, const AllGatherKGemmOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

}  // namespace tileweft
