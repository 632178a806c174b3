#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "tileweft/error.hpp"

namespace tileweft {

/// The type of a tensor's elements. `i32` is for lengths, indices, packed 4-bit codes and products of `i8` matrices.
enum class DType : std::uint8_t { f16, bf16, f32, i32, i8 };

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  if (dtype == DType::i8) return 1;
  return dtype <= DType::bf16 ? 2 : 4;
}

constexpr bool is_integer(DType dtype) { return dtype == DType::i32 || dtype == DType::i8; }

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = DeviceKind::cuda, .index = index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return kind == DeviceKind::cuda; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// The indices from `begin` up to, but not including, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
  friend bool operator==(const Range&, const Range&) = default;
};

/// A tensor's sizes or strides, held without allocating. Negative positions count from the end.
class Dims {
 public:
  static constexpr int capacity = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values) : size_(static_cast<int>(values.size())) {
    if (values.size() > values_.size()) {
      throw Error(ErrorKind::invalid_argument, "a tensor has at most " + std::to_string(capacity) +
                                                   " dimensions, not " + std::to_string(values.size()));
    }
    std::ranges::copy(values, values_.begin());
  }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t& operator[](int position) { return values_[slot(position)]; }
  std::int64_t operator[](int position) const { return values_[slot(position)]; }
  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  [[nodiscard]] int slot(int position) const {
    if (position < -size_ || position >= size_) {
      throw Error(ErrorKind::invalid_argument,
                  "a tensor of " + std::to_string(size_) + " dimensions has no dimension " + std::to_string(position));
    }
    return position < 0 ? position + size_ : position;
  }

  std::array<std::int64_t, capacity> values_{};
  int size_ = 0;
};

/// A view of memory that the caller owns. Strides count elements. Use it as `Tensor` or `ConstTensor`.
template <class Data>
struct BasicTensor {
  Data* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  Dims sizes;
  Dims strides;

  BasicTensor() = default;

  BasicTensor(Data* data, DType dtype, Device device, const Dims& sizes, const Dims& strides)
      : data(data), dtype(dtype), device(device), sizes(sizes), strides(strides) {}

  /// A contiguous tensor whose last dimension varies fastest.
  BasicTensor(Data* data, DType dtype, Device device, const Dims& sizes)
      : BasicTensor(data, dtype, device, sizes, sizes) {
    std::uint64_t stride = 1;  // Unsigned, so that absurd sizes reach the operation that refuses them.
    for (int dim = sizes.size() - 1; dim >= 0; --dim) {
      strides[dim] = static_cast<std::int64_t>(stride);
      stride *= static_cast<std::uint64_t>(sizes[dim]);
    }
  }

  template <class Other>
    requires std::is_convertible_v<Other*, Data*>
  BasicTensor(const BasicTensor<Other>& other)
      : BasicTensor(other.data, other.dtype, other.device, other.sizes, other.strides) {}

  /// The same elements with the last two dimensions exchanged.
  [[nodiscard]] BasicTensor transposed() const {
    BasicTensor result = *this;
    std::swap(result.sizes[-1], result.sizes[-2]);
    std::swap(result.strides[-1], result.strides[-2]);
    return result;
  }

  /// The elements whose index along `dim` lies in `range`.
  [[nodiscard]] BasicTensor slice(int dim, Range range) const {
    if (range.begin < 0 || range.end < range.begin || range.end > sizes[dim]) {
      throw Error(ErrorKind::invalid_argument, "slice: " + std::to_string(range.begin) + " to " +
                                                   std::to_string(range.end) + " is not within a size of " +
                                                   std::to_string(sizes[dim]));
    }
    using Byte = std::conditional_t<std::is_const_v<Data>, const std::byte, std::byte>;
    BasicTensor result = *this;
    result.sizes[dim] = range.size();
    if (data != nullptr) result.data = static_cast<Byte*>(data) + range.begin * strides[dim] * size_of(dtype);
    return result;
  }
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

}  // namespace tileweft
