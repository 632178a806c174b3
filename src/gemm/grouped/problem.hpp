#pragma once

#include <optional>

#include "gemm/grouped/params.hpp"
#include "quant/packing/packing.hpp"
#include "runtime/args/arguments.hpp"
#include "tileweft/grouped_gemm.hpp"

namespace tileweft::detail::grouped {

/// A checked `GroupWeights`. If they are `packed`, `matrix` has only their address and their shape.
struct Weights {
  Matrix matrix;
  std::optional<quant::PackedLayout> packed = std::nullopt;

  [[nodiscard]] int groups() const { return static_cast<int>(matrix.batches); }
  [[nodiscard]] std::int64_t outputs() const { return matrix.rows; }
  [[nodiscard]] std::int64_t inputs() const { return matrix.columns; }
  [[nodiscard]] Dims sizes() const { return {matrix.batches, matrix.rows, matrix.columns}; }
};

/// For each group, d = gate(source * weights^T + bias).
struct GroupedProblem {
  RowSource source;
  Weights weights;
  Matrix bias = {};  ///< It has no data if there is none.
  Gate gate = {};
  Matrix d;  ///< With a gate, a padded matrix of the type of `source`.
  /// On a GPU: where the rows of `source` come from. A tile starts when its own have arrived.
  FarRows fetched = {};
  /// On a GPU: where the rows of `d` go, each as soon as it is done. `d` itself may then stay unwritten.
  FarRows sent = {};
  int turn = 0;            ///< Which of its list's two products this is.
  Handover handover = {};  ///< From `handover_to` for the first product, and from `multiply` for the second.
};

/// For each group g, dw[g] = dy^T * x.
struct WgradProblem {
  Matrix dy;
  Matrix x;
  Matrix dw;
};

/// Checks the left operand of a grouped product, [rows, columns], whose type is one that the device multiplies.
Matrix check_rows(Arguments& arguments, std::string_view name, const ConstTensor& tensor);
/// Checks weights for that operand, which is named `rows_name`, except for their sizes.
Weights check_weights(Arguments& arguments, std::string_view name, const GroupWeights& weights,
                      std::string_view rows_name, DType type);
Matrix check_bias(Arguments& arguments, std::string_view name, const std::optional<ConstTensor>& bias,
                  const Weights& weights, DType type);

/// Checks floats of exactly these sizes, and with a `type`, of that type.
Matrix check_floats(Arguments& arguments, std::string_view name, const ConstTensor& tensor, const Dims& sizes,
                    bool is_written, std::optional<DType> type = std::nullopt);
/// Throws unless one launch can number the tiles of so many rows and columns, in so many groups.
void require_few_tiles(const Arguments& arguments, std::int64_t groups, std::int64_t rows, std::int64_t columns);

}  // namespace tileweft::detail::grouped
