#pragma once

#include <string>
#include <string_view>

#include "kernels/scheduler/scheduler.hpp"
#include "runtime/driver/tier.hpp"
#include "runtime/output.hpp"
#include "runtime/text.hpp"
#include "tileweft/detail/hardware_types.hpp"

// What the host and the GEMM loop agree on.

namespace tileweft::detail {

/// Tiles in shared memory are made of lines of this many bytes.
inline constexpr int line_bytes = 128;

/// What the loop is compiled for, beside its pattern and type. One list of these makes a pattern's kernels and tells
/// its plan what there is.
struct TileForm {
  int columns;
  Major a = Major::k;
  Major b = Major::k;
  int rows = Hopper::rows;
};

/// Such as gemm_sm90_128x256_bf16_k_mn.
inline std::string kernel_name(std::string_view config, Tier tier, DType type, const TileForm& form) {
  const auto major = [](Major order) { return order == Major::k ? "_k" : "_mn"; };
  return std::string(config) + "_" + std::string(name_of(tier)) + "_" + std::to_string(form.rows) + "x" +
         std::to_string(form.columns) + "_" + std::string(type == DType::f32 ? "tf32" : name_of(type)) + major(form.a) +
         major(form.b);
}

struct OperandParams {
  TensorMap map;
  int batch_step;          ///< 0 if one matrix serves every batch, else 1.
  bool read_once = false;  ///< Whether each row is needed by one block alone.
  /// Of a tile. It is fewer for a small operand, since the copy engine is slow to make up rows past the edge. The
  /// others feed only sums that are never stored.
  int loaded_rows = 0;
};

/// What to bring into L2 while the kernel before this one ends: the first steps of the K-major operands.
struct PrefetchParams {
  struct Operand {
    Matrix matrix = {};  ///< It may have no rows.
    /// The tiles that need the same rows. Each asks for its share: asking twice costs more than prefetching gains.
    int sharers = 1;
  };

  Operand a = {};
  Operand b = {};
  int steps = 0;
};

struct MainloopParams {
  OperandParams a;
  OperandParams b;
  Schedule schedule;
  PrefetchParams prefetch = {};
  /// For i8: whether the sink is given the bits of the i32 sums, rather than the floats nearest to them.
  bool keeps_integers = false;
};

struct StoreParams {
  enum class Way : std::uint8_t {
    boxes,     ///< Whole vectors of strips, which on Hopper the copy engine stores.
    lines,     ///< The lanes store strips element by element.
    sideways,  ///< The output is column-major, and the lanes store their own sums.
  };

  TensorMap map;
  TensorMap last_map;  ///< For a tile's last strip, if that is narrower than the rest.
  Way way;
  float alpha;
  Output output;
};

}  // namespace tileweft::detail
