#pragma once

#include <optional>

#include "norm/rms_norm.hpp"
#include "runtime/memory.hpp"
#include "runtime/output.hpp"
#include "tileweft/gemm.hpp"

// The norm before a GEMM and the gating after it, for the dense and 4-bit families.

namespace tileweft::detail {

/// What a problem's kernel has to do besides its product and its epilogue.
struct Fusions {
  std::optional<NormSetting> norm = std::nullopt;
  Gating gating = Gating::none;
  std::optional<Matrix> gated_bias = std::nullopt;  ///< No kernel takes one, so such gating is never fused.
  bool constant_weight = false;

  [[nodiscard]] bool is_gated() const { return gating != Gating::none; }
};

/// The columns of the result, for a weight of so many outputs.
std::int64_t result_columns(const Arguments& arguments, Gating gating, std::int64_t outputs);

/// For the checked input `x` and result.
Fusions check_fusions(Arguments& arguments, const GemmOptions& options, const Matrix& x, const Matrix& result);

/// Runs, as kernels of their own, the fusions that a product's kernel cannot take. The `take` methods are pure
/// functions. They remove a fusion from the problem, and put a matrix in workspace in place of the input or the output.
/// That matrix has no address until `run_before`.
class UnfusedSteps {
 public:
  void take_norm(Fusions& fusions, Matrix& x, const Output& output, WorkspaceLayout& workspace);
  void take_gating(Fusions& fusions, Output& output, Activation& activation, WorkspaceLayout& workspace);

  void run_before(const Queue& queue, std::byte* workspace, Matrix& x, Output& output) const;
  void run_after(const Queue& queue, std::byte* workspace) const;

 private:
  struct Gate {
    Matrix sums;  ///< In f32, so that the result is still rounded once.
    Gating gating;
    Activation activation;
    Matrix result;
  };

  std::optional<NormProblem> norm_;
  std::optional<Gate> gate_;
  std::size_t normed_at_ = 0;
  std::size_t sums_at_ = 0;
};

}  // namespace tileweft::detail
