#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/memory.hpp"
#include "tileweft/tensor.hpp"

// The harness is what the command, the tests and the benchmarks share: data, placement, verification and timing.

namespace tileweft::harness {

enum class Layout : std::uint8_t {
  row_major,
  column_major,
  heads_outside,  ///< [B, S, H, D] lies as [B, H, S, D].
};

/// How an array lies in its memory. Counts are in elements.
struct Storage {
  Layout layout = Layout::row_major;
  int line_padding = 0;  ///< After each row, or each column.
  int margin = 0;        ///< Before the first element and after the last.
};

/// A tensor of one to four dimensions that shares ownership of its memory. Transfers wait for `stream`.
class Array {
 public:
  Array() = default;
  /// Uninitialised.
  Array(Device device, DType dtype, const Dims& sizes, Storage storage = {});
  /// A copy of a host tensor, rounded to `dtype`.
  static Array copy_of(const ConstTensor& host, Device device, DType dtype, Storage storage = {});

  [[nodiscard]] const Tensor& view() const { return view_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Fills the elements, and the gaps around them, with NaN.
  void poison(Stream stream = nullptr) const;
  /// Sets the elements from a host tensor, and the gaps to NaN.
  void assign(const ConstTensor& host, Stream stream = nullptr) const;
  void copy_to(const Tensor& host, Stream stream = nullptr) const;
  /// Whether the gaps are as `poison` left them.
  [[nodiscard]] bool gaps_are_intact() const;

 private:
  [[nodiscard]] Array on_host() const { return {Device::cpu(), view_.dtype, view_.sizes, storage_}; }
  /// Whether one block copy moves all the elements and nothing else.
  [[nodiscard]] bool matches(const ConstTensor& host) const;

  detail::Memory memory_;
  std::size_t bytes_ = 0;
  Storage storage_;
  Tensor view_;
};

/// The threads that host work in the harness may use.
int host_threads();

}  // namespace tileweft::harness
