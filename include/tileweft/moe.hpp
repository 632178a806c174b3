#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <optional>

#include "tileweft/grouped_gemm.hpp"

// A mixture of experts: `route` chooses some experts for each token, and `experts` runs them. There are T tokens of H
// elements, and E experts with an intermediate size of I. Each token has `top_k` *slots*, which each name an expert.

namespace tileweft {

/// The most experts that a router may choose from, and that one rank may hold.
inline constexpr int max_experts = 1024;

/// How a router's logits become scores.
enum class Scoring : std::uint8_t { softmax, sigmoid };
inline constexpr std::array scoring_names{"softmax", "sigmoid"};

struct RouteOptions {
  Scoring scoring = Scoring::softmax;
  /// Divides the chosen scores by their sum. With `softmax`, that equals a softmax over the chosen logits alone.
  bool normalize = true;
  /// Multiplies the weights, last.
  float scale = 1;
  /// [E]. It is added to the scores to choose the experts, but does not enter the weights.
  std::optional<ConstTensor> bias = std::nullopt;
  /// Cuts the experts into so many groups of neighbours, at most 32, and chooses only from the best `top_groups`.
  int groups = 1;
  int top_groups = 1;
  /// A group's score is the sum of its best 1 or 2 biased scores.
  int group_top_k = 2;
};

/// Chooses the `top_k` experts with the highest scores, best first, and of equal ones the lowest. It computes in fp32.
///
/// `logits` is [T, E], f16, bf16 or f32. `ids` is i32 [T, top_k], with `top_k` at most 32, and `weights` has the same
/// shape and any of the three types. A token with a NaN among its logits still gets distinct experts, but NaN weights.
TILEWEFT_API void route(const ConstTensor& logits, const Tensor& ids, const Tensor& weights,
                        const RouteOptions& options = {}, const Launch& launch = {});

/// What `route` gives.
struct Routes {
  ConstTensor ids;
  ConstTensor weights;
};

/// Expert e computes down[e](gated(gate_up[e](x))). The biases have the type of `x`.
struct ExpertWeights {
  GroupWeights gate_up;                                    ///< [E, 2 I, H].
  GroupWeights down;                                       ///< [E, H, I].
  std::optional<ConstTensor> gate_up_bias = std::nullopt;  ///< [E, 2 I].
  std::optional<ConstTensor> down_bias = std::nullopt;     ///< [E, H].
};

/// With s for `gate_scale`, the gated value is activation(s * gate) / s * (up + up_offset). Before that, the gate is
/// clamped to at most `limit`, and up to plus or minus `limit`. gpt-oss has 1.702, 1 and 7.
struct ExpertsOptions {
  Activation activation = Activation::silu;
  /// Where the outputs of `gate_up` have the gates. With 4-bit weights, `interleaved` is the quicker.
  Gating gating = Gating::halves;
  float limit = std::numeric_limits<float>::infinity();
  float gate_scale = 1;
  float up_offset = 0;
  /// For a rank that holds only some of `all_experts`: its weights are those from `first_expert` on. Slots that name
  /// another rank's expert add nothing. If it is unset, `all_experts` is `first_expert` + E.
  int first_expert = 0;
  std::optional<int> all_experts = std::nullopt;
  /// [T, H], such as a residual or a shared expert's output. It is added to the result once.
  std::optional<ConstTensor> c = std::nullopt;
  /// [T * top_k, 2 I], of the type of `x`. It receives what `experts_backward` needs: the outputs of `gate_up`, in an
  /// order of the library's own.
  std::optional<Tensor> factors = std::nullopt;
};

/// y[t] = c[t] + the sum over the slots j of weights[t, j] * expert ids[t, j] of x[t]. The sum is in fp32, in the order
/// of the slots. No token is ever dropped, and a token with an id that names no expert gets NaN.
///
/// `x` is [T, H], f16 or bf16, or on the CPU also f32. Weights of 16 bits have the same type. `y` is [T, H], of any of
/// the three types.
TILEWEFT_API void experts(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights, const Tensor& y,
                          const ExpertsOptions& options = {}, const Launch& launch = {});

/// The workspace that `experts` needs for these arguments, under any limit of SMs.
TILEWEFT_API std::size_t experts_workspace_bytes(const ConstTensor& x, const Routes& routes,
                                                 const ExpertWeights& weights, const Tensor& y,
                                                 const ExpertsOptions& options = {});

/// The gradients of a loss. Each has the shape of what it belongs to, and is computed only if it is set.
struct ExpertsGradients {
  ConstTensor dy;  ///< Is read, and has the type of `x`.
  std::optional<Tensor> dx = std::nullopt;
  std::optional<Tensor> d_weights = std::nullopt;  ///< Of the routes' weights.
  std::optional<Tensor> d_gate_up = std::nullopt;
  std::optional<Tensor> d_down = std::nullopt;
  std::optional<Tensor> d_gate_up_bias = std::nullopt;
  std::optional<Tensor> d_down_bias = std::nullopt;
};

/// The backward pass of `experts`, for the same arguments. `options.factors` must hold what that call left there.
/// Weights of 4 bits are expanded to 16 in the workspace.
TILEWEFT_API void experts_backward(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights,
                                   const ExpertsGradients& gradients, const ExpertsOptions& options,
                                   const Launch& launch = {});

/// The workspace that `experts_backward` needs for these arguments, under any limit of SMs.
TILEWEFT_API std::size_t experts_backward_workspace_bytes(const ConstTensor& x, const Routes& routes,
                                                          const ExpertWeights& weights,
                                                          const ExpertsGradients& gradients,
                                                          const ExpertsOptions& options);

}  // namespace tileweft
