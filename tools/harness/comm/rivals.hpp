#pragma once

#include <memory>

#include "tileweft/world.hpp"
#include "tools/harness/array.hpp"

namespace tileweft::harness {

/// Such as 130100 for 13.1.0. Throws if cuBLAS cannot be loaded.
int cublas_version();

/// NCCL's own collectives and cuBLAS, on a world's ranks and its stream. Both are loaded at run time. Tensors are
/// contiguous and bf16.
class Rivals {
 public:
  /// All ranks make it together. If it cannot be made on one, it throws on all.
  explicit Rivals(const World& world);

  /// d = a * b^T
  void gemm(const Tensor& a, const Tensor& b, const Tensor& d) const;
  void all_reduce(const Tensor& term, const Tensor& sum) const;
  void all_gather(const Tensor& shard, const Tensor& whole) const;
  void reduce_scatter(const Tensor& whole, const Tensor& shard) const;

 private:
  int gpu_;
  Stream stream_;
  detail::Memory workspace_;
  std::shared_ptr<void> cublas_;
  std::shared_ptr<void> communicator_;
};

}  // namespace tileweft::harness
