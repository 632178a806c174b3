#pragma once

#include <cstdint>
#include <vector>

#include "tileweft/collectives.hpp"
#include "tools/harness/array.hpp"
#include "tools/harness/verdict.hpp"

namespace tileweft::harness {

/// A collective on a window of a `Payload`, viewed as [rows, columns].
struct CollectiveCall {
  detail::Operation operation;
  std::int64_t rows = 1;
  std::int64_t columns = 0;
  std::int64_t first = 0;  ///< Of the window.
  int dim = -1;
  int root = 0;
  AllReduceAlgorithm algorithm = AllReduceAlgorithm::automatic;

  [[nodiscard]] std::int64_t elements() const { return operation == detail::Operation::barrier ? 0 : rows * columns; }
};

/// What one rank sends in collectives, and what it should then get. The values repeat with a long prime period, differ
/// between ranks, and include zeros of both signs, subnormals, infinities and NaN.
class Payload {
 public:
  Payload(World& world, DType dtype, std::int64_t elements, std::uint64_t seed);

  /// `result` has room for the whole window.
  void enqueue(const CollectiveCall& call, void* result) const;
  /// Compares a host's copy of that with the sum in rank order, or with the sender's bits.
  [[nodiscard]] Verdict verify(const CollectiveCall& call, const std::byte* result) const;

 private:
  static constexpr std::int64_t period = 65521;

  [[nodiscard]] const std::byte* expected(const CollectiveCall& call, std::int64_t row, std::int64_t column) const;

  World& world_;
  int ranks_;
  DType dtype_;
  std::vector<std::vector<std::byte>> periods_;  ///< Of each rank's values, and then of their sums.
  Array own_;
};

}  // namespace tileweft::harness
