#pragma once

#include <cstddef>
#include <memory>

#include "tileweft/tensor.hpp"

namespace tileweft {

namespace detail::comm {
struct SymmetricBlock;
}

/// Memory that lies at the same offset in every rank's heap, from `World::allocate`. Copies of a `Symmetric` share the
/// memory, which may outlive its world. The memory is reused only after every rank has released it, so a rank need only
/// wait for its own kernels before releasing it.
class TILEWEFT_API Symmetric {
 public:
  explicit Symmetric(std::shared_ptr<const detail::comm::SymmetricBlock> block) : block_(std::move(block)) {}

  /// This rank's memory. Memory from `allocate_bytes` is viewed as i32.
  [[nodiscard]] const Tensor& view() const;
  /// Another rank's memory, at an address by which this rank's device can reach it. Operations take it as an operand.
  /// It throws for a rank that is joined to this one by NCCL.
  [[nodiscard]] Tensor on_rank(int rank) const;

  /// The address of this rank's memory, aligned to 256 bytes.
  template <class T>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(view().data);
  }

 private:
  std::shared_ptr<const detail::comm::SymmetricBlock> block_;
};

}  // namespace tileweft
