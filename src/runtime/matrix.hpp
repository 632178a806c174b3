#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "runtime/arithmetic.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft::detail {

/// A batch of matrices: what a checked tensor becomes, on the host and in kernels. Strides count elements. A
/// batch of one has a batch stride of 0, so it serves any batch index.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t batches = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  [[nodiscard]] constexpr std::byte* at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return data + (batch * batch_stride + row * row_stride + column * column_stride) * size_of(dtype);
  }

  [[nodiscard]] constexpr bool empty() const { return batches == 0 || rows == 0 || columns == 0; }

  [[nodiscard]] constexpr Matrix transposed() const {
    return {data, dtype, batches, columns, rows, batch_stride, column_stride, row_stride};
  }

  [[nodiscard]] constexpr Matrix row_slice(Range range) const {
    return {at(0, range.begin, 0), dtype, batches, range.size(), columns, batch_stride, row_stride, column_stride};
  }

  [[nodiscard]] constexpr Matrix column_slice(Range range) const { return transposed().row_slice(range).transposed(); }

  /// The same layout at another address.
  [[nodiscard]] constexpr Matrix placed_at(std::byte* address) const {
    return {address, dtype, batches, rows, columns, batch_stride, row_stride, column_stride};
  }

  /// Whether neighbours in a column lie closer than neighbours in a row.
  [[nodiscard]] bool is_column_major() const {
    return rows > 1 && (columns == 1 ? row_stride == 1 : std::abs(row_stride) < std::abs(column_stride));
  }

  /// Whether every row is contiguous and starts at a multiple of 16 bytes.
  [[nodiscard]] bool has_aligned_rows() const {
    const int vector = 16 / size_of(dtype);
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && (columns == 1 || column_stride == 1) &&
           (rows == 1 || row_stride % vector == 0) && batch_stride % vector == 0;
  }

  /// Whether rows also end at a multiple of 16 bytes.
  [[nodiscard]] bool is_whole_vectors() const { return has_aligned_rows() && columns * size_of(dtype) % 16 == 0; }

  friend bool operator==(const Matrix&, const Matrix&) = default;
};

/// The layout of our own scratch matrices, not yet placed. Rows hold whole vectors and whole groups of 8
/// elements, and long ones whole cache lines, so that a tile's row never straddles two.
constexpr Matrix padded_matrix(DType dtype, std::int64_t batches, std::int64_t rows, std::int64_t columns) {
  const std::int64_t pitch = round_up(columns, std::int64_t{columns >= 512 ? 64 : 8} * (dtype == DType::i8 ? 2 : 1));
  return {nullptr, dtype, batches, rows, columns, batches == 1 ? 0 : rows * pitch, pitch, 1};
}

/// The memory that a `padded_matrix` takes.
constexpr std::size_t padded_bytes(const Matrix& matrix) {
  return static_cast<std::size_t>(matrix.batches * matrix.rows * matrix.row_stride * size_of(matrix.dtype));
}

/// Views a tensor of one, two or three dimensions. It checks nothing.
inline Matrix as_matrix(const ConstTensor& tensor) {
  const int dims = tensor.sizes.size();
  const std::int64_t batches = dims == 3 ? tensor.sizes[0] : 1;
  return {.data = static_cast<std::byte*>(const_cast<void*>(tensor.data)),
          .dtype = tensor.dtype,
          .batches = batches,
          .rows = dims > 1 ? tensor.sizes[-2] : 1,
          .columns = tensor.sizes[-1],
          .batch_stride = batches > 1 ? tensor.strides[0] : 0,
          .row_stride = dims > 1 ? tensor.strides[-2] : 0,
          .column_stride = tensor.strides[-1]};
}

/// Matrices with two batch dimensions: layers that are each a `Matrix`.
struct Stack {
  Matrix first;
  std::int64_t layers = 1;
  std::int64_t layer_stride = 0;

  [[nodiscard]] constexpr Matrix operator[](std::int64_t layer) const {
    return first.placed_at(first.data + layer * layer_stride * size_of(first.dtype));
  }
  [[nodiscard]] constexpr bool empty() const { return layers == 0 || first.empty(); }
};

/// Views a tensor of one to four dimensions. It checks nothing.
inline Stack as_stack(const ConstTensor& tensor) {
  if (tensor.sizes.size() < 4) return {as_matrix(tensor)};
  const auto rest = [](const Dims& dims) { return Dims{dims[1], dims[2], dims[3]}; };
  return {as_matrix({tensor.data, tensor.dtype, tensor.device, rest(tensor.sizes), rest(tensor.strides)}),
          tensor.sizes[0], tensor.strides[0]};
}

}  // namespace tileweft::detail
