#pragma once

#include <string>
#include <string_view>

#include "kernels/loader/prefetch_params.hpp"
#include "kernels/scheduler/schedule.hpp"
#include "runtime/driver/tier.hpp"
#include "runtime/output.hpp"
#include "runtime/text.hpp"
#include "tileweft/detail/hardware_types.hpp"

// The parameters that the host passes to a GEMM kernel.

namespace tileweft::detail {

/// Tiles in shared memory are made of *lines* of this many bytes, the width of TMA's swizzle.
inline constexpr int line_bytes = 128;

/// The tile shape and operand layouts that a kernel is compiled for, besides its parts and type. One list of
/// forms both instantiates the kernels and tells their plan which exist.
struct TileForm {
  int columns;
  Major a = Major::k;
  Major b = Major::k;
  int rows = Hopper::rows;
};

/// Such as gemm_sm90_128x256_bf16_k_mn.
inline std::string kernel_name(std::string_view prefix, Tier tier, DType type, const TileForm& form) {
  const auto major = [](Major order) { return order == Major::k ? "_k" : "_mn"; };
  return std::string(prefix) + "_" + std::string(name_of(tier)) + "_" + std::to_string(form.rows) + "x" +
         std::to_string(form.columns) + "_" + std::string(type == DType::f32 ? "tf32" : name_of(type)) + major(form.a) +
         major(form.b);
}

struct OperandParams {
  TensorMap map;
  int batch_step;          ///< 0 if one matrix serves every batch, else 1.
  bool read_once = false;  ///< Whether each row is loaded by only one cluster, and so need not stay in L2.
  /// The rows of a tile that are loaded. A small operand loads fewer than a whole tile, since TMA is slow to zero-fill
  /// rows past the edge. The rows left out feed only results that are never stored.
  int loaded_rows = 0;
};

/// The most lines that are prefetched of each row of a K-major operand.
inline constexpr int prefetched_lines = 4;

struct MainloopParams {
  OperandParams a;
  OperandParams b;
  Schedule schedule;
  PrefetchParams prefetch = {};
  /// For i8: whether the epilogue gets the bits of the i32 accumulator, rather than the nearest floats.
  bool keeps_integers = false;
};

/// The parameters of a `StoreEpilogue`. See `Strip` for its staging buffers.
struct StoreParams {
  enum class Way : std::uint8_t {
    boxes,     ///< Strips are stored in whole 16-byte vectors, by TMA on Hopper.
    lines,     ///< The lanes store strips element by element.
    turned,    ///< The output is column-major and 16-bit. The lanes transpose strips, and store whole sectors.
    sideways,  ///< Any other column-major output, which the lanes store element by element.
  };

  TensorMap map;
  TensorMap last_map;  ///< For a tile's last strip, if that is narrower than the rest.
  Way way;
  bool is_in_place = false;  ///< Whether TMA overwrites an addend, which the lanes have read.
  float alpha;
  Output output;
};

}  // namespace tileweft::detail
