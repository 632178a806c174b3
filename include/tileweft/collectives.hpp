#pragma once

#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"
#include "tileweft/world.hpp"

// Tensors are ordinary memory with any strides, which may differ between ranks. Sums are fp32, in rank order, and
// rounded once, so every rank gets the same bits. What only moves data keeps its bits, and takes i32 too.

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
  one_shot,  ///< Every rank sends all to all. It has the least latency, and takes up to 512 KiB over the number of
             ///< ranks.
  two_shot,  ///< Each rank sums a part, and sends that on. It has the least traffic.
};

struct AllReduceOptions {
  /// The result is the same with either. The CPU back end ignores it.
  AllReduceAlgorithm algorithm = AllReduceAlgorithm::automatic;
};

struct BroadcastOptions {
  int root = 0;
};

struct BarrierOptions {};

/// Sums every rank's `term` into `sum`, which has its shape and type, and may be it.
TILEWEFT_API void all_reduce(World& world, const ConstTensor& term, const Tensor& sum,
                             const AllReduceOptions& options = {}, const Launch& launch = {});

/// Copies the root's `tensor` into every other rank's.
TILEWEFT_API void broadcast(World& world, const Tensor& tensor, const BroadcastOptions& options = {},
                            const Launch& launch = {});

/// Holds back what follows on the stream until every rank has come here, and publishes what each wrote before.
TILEWEFT_API void barrier(World& world, const BarrierOptions& options = {}, const Launch& launch = {});

// Below, tensors are [rows, columns] or [batch, rows, columns], and are split by `shard_range`. `shard` may be this
// rank's own slice of `whole`.

/// Joins every rank's `shard` into `whole`, on every rank.
TILEWEFT_API void all_gather(World& world, const ConstTensor& shard, const Tensor& whole,
                             const AllGatherOptions& options = {}, const Launch& launch = {});

/// Sums every rank's `whole`, and leaves each rank its `shard` of the sum. The two may differ in type.
TILEWEFT_API void reduce_scatter(World& world, const ConstTensor& whole, const Tensor& shard,
                                 const ReduceScatterOptions& options = {}, const Launch& launch = {});

}  // namespace tileweft
