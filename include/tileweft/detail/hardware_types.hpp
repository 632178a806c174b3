#pragma once

#include <array>
#include <cstdint>

// Objects whose size and alignment the hardware fixes. Host code and kernels both name them.

namespace tileweft::detail {

inline constexpr int warp_size = 32;
inline constexpr int warps_per_warpgroup = 4;

/// Describes a tensor to the Tensor Memory Accelerator (TMA). Only the driver can fill it.
struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

/// A barrier in shared memory that counts arrivals and bytes.
struct alignas(8) Mbarrier {
  std::uint64_t opaque;
};

/// The widest load or store of one thread.
struct alignas(16) Vector {
  std::array<std::uint32_t, 4> words;
};

/// An element's place in a three-dimensional tensor map, fastest dimension first.
struct Coordinates {
  int inner;
  int outer;
  int batch;
};

/// An element's place in a five-dimensional tensor map.
using Coordinates5 = std::array<int, 5>;

/// Where an im2col box starts (a channel, and a position of the filter), and which of the filter's taps to read.
struct ImageCoordinates {
  int channel;
  int w;
  int h;
  int image;
  std::uint16_t tap_w;
  std::uint16_t tap_h;
};

/// One lane's part of 16 x 16 elements of 16 bits, as the tensor cores take them.
using Fragment = std::array<std::uint32_t, 4>;

/// The 16-bit types that tensor cores multiply.
enum class Half : std::uint8_t { f16, bf16 };

/// Which index of an operand is contiguous: K, or the one that it shares with the result (M or N).
enum class Major : std::uint8_t { k, mn };

}  // namespace tileweft::detail
