#pragma once

#include <functional>
#include <optional>

#include "comm/collectives/exchange.hpp"
#include "distributed/common/route.hpp"
#include "distributed/gemm/scatter/params.hpp"
#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::distributed {

/// What is to become of a rank's product.
struct ScatterProblem {
  Operation operation;
  Strategy strategy;
  /// The shape of the result over all ranks, and the type in which it travels.
  Matrix product;
  /// Where this rank's part of the result goes, with its addends.
  Output output;
  Matrix joined = {};          ///< For an all-scatter, the result of which that is some columns.
  bool is_transposed = false;  ///< Whether the caller's problem is the transpose.
  /// The type of the operands, if the GEMM loop can multiply them.
  std::optional<DType> operand_type = std::nullopt;
};

/// The type in which the terms of a sum travel.
DType partial_type(DType result, bool f32_partials, Strategy strategy);

/// The host's side of a `ScatterProtocol`, and of the ways to do without one. It is the same on all ranks.
class ScatterPlan {
 public:
  /// What it needs of workspace is added to `workspace`.
  ScatterPlan(const Arguments& arguments, comm::WorldState& world, const Queue& queue, const ScatterProblem& problem,
              WorkspaceLayout& workspace);

  [[nodiscard]] Route route() const { return route_; }
  /// Where this rank's product goes, if its term lies at `data`.
  [[nodiscard]] Output term_at(std::byte* data = nullptr) const;
  /// If the route is fused: the loop's, for operands of this `depth_of`.
  [[nodiscard]] Schedule schedule(std::int64_t depth) const;

  /// How the caller makes its product. `workspace` is the start of the layout.
  struct GemmLaunchers {
    std::function<void(const Output& term, std::byte* workspace)> alone;
    /// It need only set the loop and alpha, and launch the kernel.
    std::function<void(ScatterParams& params, const Grid& grid, std::byte* workspace)> fused = nullptr;
  };

  void run(const WorkspaceLayout& layout, Workspace given, const GemmLaunchers& launchers) const;

 private:
  using Task = ScatterProtocol::Task;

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
  Route route_;
  Strategy strategy_;  ///< With the default's choice made, if it has a name.
  Task task_ = Task::sum_all;
  bool pushes_ = false;
  std::optional<std::size_t> term_at_;  ///< In the workspace, if the heap is too far for it.
  int tile_columns_ = wide_tiling.columns;
  int chunk_rows_ = 1;
  int clusters_ = 0;       ///< That compute, if the route is fused.
  int comm_clusters_ = 0;  ///< That do not.
};

}  // namespace tileweft::detail::distributed
