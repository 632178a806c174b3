#pragma once

#include "tileweft/launch.hpp"
#include "tileweft/norm.hpp"
#include "tileweft/tensor.hpp"
#include "tileweft/world.hpp"

// Collectives take tensors in ordinary memory, with any strides, which may differ between ranks. Sums are fp32, in rank
// order, and rounded once, so every rank gets the same bits. Collectives that only move data keep every bit, and also
// accept i32.

namespace tileweft {

struct AllGatherOptions {
  /// The dimension that is split: the rows (-2) or the columns (-1), counted from either end.
  int dim = -2;
};

struct ReduceScatterOptions {
  /// The dimension that is split: the rows (-2) or the columns (-1), counted from either end.
  int dim = -2;
};

enum class AllReduceAlgorithm : std::uint8_t {
  automatic,
  one_shot,  ///< Every rank sends everything to every rank. Lowest latency; for up to 512 KiB / ranks.
  two_shot,  ///< Each rank sums a part, and sends that sum to the others. Least traffic.
};

struct AllReduceOptions {
  /// Both algorithms give the same result. The CPU back end ignores this option.
  AllReduceAlgorithm algorithm = AllReduceAlgorithm::automatic;
};

struct AllReduceRmsNormOptions {
  /// Is added once, to the rounded sum of the terms. It has their shape and type.
  std::optional<ConstTensor> residual = std::nullopt;
};

struct BroadcastOptions {
  int root = 0;
};

struct BarrierOptions {};

/// Sums every rank's `term` into `sum`, which has the same shape and type. The two may be the same tensor.
TILEWEFT_API void all_reduce(World& world, const ConstTensor& term, const Tensor& sum,
                             const AllReduceOptions& options = {}, const Launch& launch = {});

/// Sums every rank's `term` and the residual into `sum`, and writes the `rms_norm` of that to `y`. All are [rows,
/// columns] or [batch, rows, columns], of one type, and an output may be `term` or the residual itself. The norm and
/// the residual must be the same on every rank. Up to 512 KiB / ranks, this is one kernel.
TILEWEFT_API void all_reduce_rms_norm(World& world, const ConstTensor& term, const RmsNorm& norm, const Tensor& y,
                                      const Tensor& sum, const AllReduceRmsNormOptions& options = {},
                                      const Launch& launch = {});

/// Copies the root's `tensor` into every other rank's `tensor`.
TILEWEFT_API void broadcast(World& world, const Tensor& tensor, const BroadcastOptions& options = {},
                            const Launch& launch = {});

/// Holds back later work on the stream until every rank has reached the barrier, and makes each rank's earlier writes
/// visible to the others.
TILEWEFT_API void barrier(World& world, const BarrierOptions& options = {}, const Launch& launch = {});

/// Joins every rank's `shard` into `whole`, on every rank. `whole` is [rows, columns] or [batch, rows, columns], and a
/// rank's `shard` is its `shard_range` along `options.dim`. `shard` may be a view of that slice of `whole`.
TILEWEFT_API void all_gather(World& world, const ConstTensor& shard, const Tensor& whole,
                             const AllGatherOptions& options = {}, const Launch& launch = {});

/// Sums every rank's `whole`, and leaves each rank its `shard` of the sum. The two are shaped as for `all_gather`, and
/// may differ in type. `shard` may be a view of this rank's slice of `whole`.
TILEWEFT_API void reduce_scatter(World& world, const ConstTensor& whole, const Tensor& shard,
                                 const ReduceScatterOptions& options = {}, const Launch& launch = {});

}  // namespace tileweft
