#pragma once

#include <vector>

#include "tools/harness/gemm/w4a16_data.hpp"

namespace tileweft::harness {

/// Which side of the weight is cut between ranks: its outputs, or its inputs.
enum class WeightSplit : std::uint8_t { columns, rows };

/// A 4-bit GEMM as the shards of tensor parallelism, all on one device. Nothing crosses between them: the host puts
/// their results together.
class ShardedW4a16 {
 public:
  ShardedW4a16(const GemmData& data, const QuantizedWeight& weight, Device device, int ranks, WeightSplit split);

  /// Runs them one after another.
  void run(const Launch& launch = {}) const;
  void poison(Stream stream = nullptr) const;
  /// Leaves the whole result in `data.d`.
  void collect(const GemmData& data, Stream stream = nullptr) const;
  [[nodiscard]] std::size_t workspace_bytes() const;

  std::vector<PlacedW4a16> shards;

 private:
  bool sums_;
};

}  // namespace tileweft::harness
