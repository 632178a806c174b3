#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"
#include "tileweft/w4a16.hpp"
#include "tileweft/world.hpp"

// GEMM across ranks. Each rank passes its own shards. Types, strides, batches and shared options work as in `gemm`,
// with `c` and `bias` matching this rank's `d`. In shapes, P is the number of ranks, and M/P is this rank's
// `shard_range` of M.

namespace tileweft {

enum class Operand : std::uint8_t { a, b };

/// How computation and communication are arranged. It must be the same on every rank. On the CPU every strategy runs
/// unfused, and across machines operations are fused only within each. `atomic` is refused where the link has no
/// atomics.
enum class Strategy : std::uint8_t {
  automatic,
  /// For `all_gather_gemm`, `gemm_reduce_scatter` and `gemm_all_scatter`: one kernel, all of whose blocks compute and
  /// communicate, tile by tile.
  fused,
  unfused,  ///< For every operation: a local GEMM and a collective, one after the other.

  specialized,        ///< For `gemm_all_scatter`: some blocks compute while others send.
  producer_consumer,  ///< For `gemm_all_scatter`: one kernel computes while another sends.
  bulk_synchronous,   ///< For `gemm_all_scatter`: one kernel computes, and then another moves the data.

  /// For `gemm_all_reduce`: each rank adds its tiles to every rank's sum, in fp32. The last bits vary between calls and
  /// ranks.
  atomic,
  one_shot,  ///< For `gemm_all_reduce`: every rank sums all of each tile.
  two_shot,  ///< For `gemm_all_reduce`: each rank sums a part of each tile, and the other ranks copy that sum.

  pull,  ///< For `all_gather_k_gemm`: each rank fetches the others' shards, once.
  push,  ///< For `all_gather_k_gemm`: each rank sends its shard to the others.
};

struct AllGatherGemmOptions {
  float alpha = 1.0F;
  float beta = 0.0F;
  std::optional<ConstTensor> c = std::nullopt;
  std::optional<ConstTensor> bias = std::nullopt;
  /// The operand whose rows are gathered from all ranks.
  Operand gather = Operand::a;
  /// If set, receives the whole of the gathered operand.
  std::optional<Tensor> gathered = std::nullopt;
  Strategy strategy = Strategy::automatic;
  bool allow_tf32 = false;
};

struct AllGatherKGemmOptions {
  float alpha = 1.0F;
  float beta = 0.0F;
  std::optional<ConstTensor> c = std::nullopt;
  std::optional<ConstTensor> bias = std::nullopt;
  /// If set, receives the whole of `a`.
  std::optional<Tensor> gathered = std::nullopt;
  Strategy strategy = Strategy::automatic;
  bool allow_tf32 = false;
};

struct GemmReduceScatterOptions {
  float alpha = 1.0F;
  float beta = 0.0F;
  std::optional<ConstTensor> c = std::nullopt;
  std::optional<ConstTensor> bias = std::nullopt;
  /// The result is split along this operand's rows: M for `a`, N for `b`.
  Operand scatter = Operand::a;
  /// Sends partial products in fp32 even if `d` is bf16, which doubles the traffic and leaves a single rounding. With
  /// any other floating-point `d`, they always travel in fp32.
  bool f32_partials = false;
  Strategy strategy = Strategy::automatic;
  bool allow_tf32 = false;
};

struct GemmAllReduceOptions {
  float alpha = 1.0F;
  float beta = 0.0F;
  /// `c` and `bias` are added once, and must hold the same values on every rank.
  std::optional<ConstTensor> c = std::nullopt;
  std::optional<ConstTensor> bias = std::nullopt;
  /// Sends partial products in fp32 even if `d` is bf16. See `GemmReduceScatterOptions::f32_partials`.
  bool f32_partials = false;
  Strategy strategy = Strategy::automatic;
  bool allow_tf32 = false;
};

struct GemmAllScatterOptions {
  float alpha = 1.0F;
  float beta = 0.0F;
  /// `c` and `bias` match this rank's own columns of `d`: [M, N/P] and [N/P].
  std::optional<ConstTensor> c = std::nullopt;
  std::optional<ConstTensor> bias = std::nullopt;
  Strategy strategy = Strategy::automatic;
  bool allow_tf32 = false;
};

/// All-gathers one operand and multiplies it by this rank's other operand.
///
///     gather   a          b          d
///     a        [M/P, K]   [n, K]     [M, n]      n may differ between ranks
///     b        [m, K]     [N/P, K]   [m, N]      m may differ between ranks
TILEWEFT_API void all_gather_gemm(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                  const AllGatherGemmOptions& options = {}, const Launch& launch = {});

/// `all_gather_gemm` for an `a` that is split along K: `a` is [M, K/P], `b` is [n, K], and `d` is [M, n].
TILEWEFT_API void all_gather_k_gemm(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                    const AllGatherKGemmOptions& options = {}, const Launch& launch = {});

/// Sums `alpha * a * b^T` over the ranks, in fp32 and in rank order, and leaves each rank its shard of the sum.
/// `beta * c` and `bias` are added once, by the shard's owner. Sums of i32 are exact, so k is then at most 131,071 / P.
///
///     scatter  a          b          d
///     a        [M, k]     [N, k]     [M/P, N]    k may differ between ranks
///     b        [M, k]     [N, k]     [M, N/P]
TILEWEFT_API void gemm_reduce_scatter(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                      const GemmReduceScatterOptions& options = {}, const Launch& launch = {});

/// Like `gemm_reduce_scatter`, but every rank gets the whole sum: `d` is [M, N].
TILEWEFT_API void gemm_all_reduce(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                  const GemmAllReduceOptions& options = {}, const Launch& launch = {});

/// `gemm_all_reduce` with 4-bit weights, as in a row-parallel layer. Each rank holds some of the weight's input
/// features, and the matching columns of `x`. There is no `atomic` strategy.
TILEWEFT_API void w4a16_gemm_all_reduce(World& world, const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                                        const GemmAllReduceOptions& options = {}, const Launch& launch = {});

/// Each rank computes its own columns of `d`, and every rank gets all of them. `a` is [M, k], `b` is [N/P, k], and `d`
/// is [M, N].
TILEWEFT_API void gemm_all_scatter(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                   const GemmAllScatterOptions& options = {}, const Launch& launch = {});

// Each function named `*_workspace_bytes` returns the workspace that its operation needs on this rank for the same
// arguments, under any limit of SMs. These functions do not communicate.

TILEWEFT_API std::size_t all_gather_gemm_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                                         const Tensor& d, const AllGatherGemmOptions& options = {});
TILEWEFT_API std::size_t all_gather_k_gemm_workspace_bytes(const World& world, const ConstTensor& a,
                                                           const ConstTensor& b, const Tensor& d,
                                                           const AllGatherKGemmOptions& options = {});
TILEWEFT_API std::size_t gemm_reduce_scatter_workspace_bytes(const World& world, const ConstTensor& a,
                                                             const ConstTensor& b, const Tensor& d,
                                                             const GemmReduceScatterOptions& options = {});
TILEWEFT_API std::size_t gemm_all_reduce_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                                         const Tensor& d, const GemmAllReduceOptions& options = {});
TILEWEFT_API std::size_t w4a16_gemm_all_reduce_workspace_bytes(const World& world, const ConstTensor& x,
                                                               const PackedWeight& weight, const Tensor& y,
                                                               const GemmAllReduceOptions& options = {});
TILEWEFT_API std::size_t gemm_all_scatter_workspace_bytes(const World& world, const ConstTensor& a,
                                                          const ConstTensor& b, const Tensor& d,
                                                          const GemmAllScatterOptions& options = {});

}  // namespace tileweft
