#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "comm/collectives/exchange.hpp"
#include "distributed/common/route.hpp"
#include "distributed/gemm/scatter/params.hpp"
#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::distributed {

/// What must happen to a rank's local product.
struct ScatterProblem {
  Operation operation;
  Strategy strategy;
  /// The shape of the result over all ranks, and the type in which it travels.
  Matrix product;
  /// Where this rank's part of the result goes, with its addends.
  Output output;
  Matrix joined = {};          ///< For an all-scatter: the whole result, of which `output` is some columns.
  bool is_transposed = false;  ///< Whether this is the transpose of the caller's problem.
  /// The type of the operands, if the fused GEMM kernel can multiply them.
  std::optional<DType> operand_type = std::nullopt;
  /// Whether only the ranks of this domain take part, as one step of a call across domains.
  bool is_within_domain = false;
};

/// The type in which the terms of a sum travel.
DType partial_type(DType result, bool f32_partials, Strategy strategy);

/// Plans and runs the communication of a scattering GEMM on any route, with or without a `ScatterProtocol`. All ranks
/// make the same plan.
class ScatterPlan {
 public:
  /// Reserves what the plan needs in `workspace`.
  ScatterPlan(const Arguments& arguments, comm::WorldState& world, const Queue& queue, const ScatterProblem& problem,
              WorkspaceLayout& workspace);

  [[nodiscard]] Route route() const { return route_; }
  /// Whether the caller must fuse the call within each domain, instead of calling `run`.
  [[nodiscard]] bool goes_by_domain() const { return route_ == Route::fused && spans_domains(); }
  /// The output to which the local GEMM writes, if this rank's term lies at `data`.
  [[nodiscard]] Output term_at(std::byte* data = nullptr) const;
  /// The tile schedule of the fused route. `depth` is the `depth_of` the operands.
  [[nodiscard]] Schedule schedule(std::int64_t depth) const;

  /// The caller's two ways to launch its GEMM: alone, or fused. `workspace` is the start of the layout.
  struct GemmLaunchers {
    std::function<void(const Output& term, std::byte* workspace)> alone;
    /// Only has to set `params.mainloop` and `params.alpha`, and launch the kernel.
    std::function<void(ScatterParams& params, const Grid& grid, std::byte* workspace)> fused = nullptr;
  };

  /// Begins the call. Throws if the heap is too small.
  [[nodiscard]] std::unique_ptr<const comm::Exchange> open() const;
  void run(const comm::Exchange& exchange, std::byte* workspace, const GemmLaunchers& launchers) const;

 private:
  using Task = ScatterProtocol::Task;

  [[nodiscard]] bool spans_domains() const { return ranks_ > world_.domain_size; }
  void choose_task();
  void choose_shape();
  [[nodiscard]] Matrix slot() const;
  [[nodiscard]] std::byte* stage(const comm::Exchange& exchange) const;
  [[nodiscard]] ScatterProtocol set_up(const comm::Exchange& exchange, std::byte* own) const;
  void run_fused(ScatterProtocol protocol, std::byte* workspace, const GemmLaunchers& launchers) const;
  void finish_unfused(const comm::Exchange& exchange, const Matrix& term) const;

  comm::WorldState& world_;
  Queue queue_;
  ScatterProblem problem_;
  int ranks_;  ///< That take part.
  int rank_;   ///< Among those.
  Route route_;
  Strategy strategy_;  ///< `automatic` is replaced by the strategy that it chose, if that has a name.
  Task task_ = Task::sum_all;
  bool pushes_ = false;
  std::optional<std::size_t> term_at_;  ///< The term's offset in the workspace, if the heap is in host memory.
  int tile_columns_ = wide_tiling.columns;
  int chunk_rows_ = 1;
  int clusters_ = 0;       ///< Clusters that compute, if the route is fused.
  int comm_clusters_ = 0;  ///< Clusters that only communicate.
};

}  // namespace tileweft::detail::distributed
