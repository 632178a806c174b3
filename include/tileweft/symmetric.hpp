#pragma once

#include <cstddef>
#include <memory>

#include "tileweft/tensor.hpp"

namespace tileweft {

namespace detail::comm {
struct SymmetricBlock;
}

/// Memory that lies at the same place in every rank's heap, from `World::allocate`. Copies share it, and it may outlive
/// its world. It is used again only once every rank has let go, so each need only wait for its own kernels first.
class TILEWEFT_API Symmetric {
 public:
  explicit Symmetric(std::shared_ptr<const detail::comm::SymmetricBlock> block) : block_(std::move(block)) {}

  /// This rank's. Memory that was asked for in bytes is viewed as i32.
  [[nodiscard]] const Tensor& view() const;
  /// Another rank's, at an address by which this rank's device can reach it.
  [[nodiscard]] Tensor on_rank(int rank) const;

  /// It is a multiple of 256.
  template <class T>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(view().data);
  }

 private:
  std::shared_ptr<const detail::comm::SymmetricBlock> block_;
};

}  // namespace tileweft
