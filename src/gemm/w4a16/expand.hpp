#pragma once

#include <string>

#include "quant/packing/weight_tile.hpp"
#include "runtime/device.hpp"
#include "runtime/matrix.hpp"

namespace tileweft::detail::quant {
struct PackedLayout;
}

namespace tileweft::detail::w4a16 {

/// Writes the dequantised weights from `first_output` and `first_input` on to `w`, on either back end. `w` is
/// [batches, outputs, inputs], and has 16 bits. On a GPU it should be column-major, with aligned columns. Each input
/// then has a line of memory of its own, so a weight whose inputs are out of order costs no more.
void expand_weight(const Queue& queue, const quant::PackedLayout& weight, const std::byte* packed,
                   std::int64_t first_output, std::int64_t first_input, const Matrix& w);

struct ExpandParams {
  static constexpr int threads = 128;  ///< A block takes one weight tile at a time.
  static constexpr int blocks_per_sm = 4;

  static std::string kernel(Half type, const quant::WeightTile& codes) {
    return std::string("expand_weight_") + (type == Half::f16 ? "f16" : "bf16") + (codes.has_zeros ? "_zeros" : "") +
           (codes.is_e2m1 ? "_e2m1" : "");
  }

  const std::byte* packed;
  const std::int32_t* columns;  ///< The input at each position along the packed K, or -1 for padding.
  quant::WeightTile weight_tile;
  std::int64_t all_lines;  ///< Of the weight tiles in one batch.
  std::int64_t all_steps;
  /// The weight tiles that hold a part of `w` are, in each batch, `lines` x `steps` from this line and step on.
  int first_line;
  int first_step;
  Divisor lines;
  Divisor steps;
  int tiles;
  bool is_aligned;  ///< Whether each eight outputs of a weight tile are an aligned vector of `w`.
  int first_output;
  int first_input;
  Matrix w;
};

}  // namespace tileweft::detail::w4a16
