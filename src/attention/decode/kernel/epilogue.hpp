#pragma once

#include "attention/common/partial.hpp"
#include "attention/decode/params.hpp"

namespace tileweft::detail::attention {

/// The epilogue of a decode on one rank: normalises merged results and stores them. In both decode kernels, every
/// thread that may write has an epilogue object.
///
/// All those threads call `open` in the main kernel, and `close` in the merge kernel. A warp calls `prepare` before
/// it writes. Only `target_of` may be called before the PDL wait for the previous kernel.
template <DecodeForm Form>
class DecodeEpilogue {
 public:
  using Params = DecodeParams;
  using Target = QuadTarget;
  /// Whether every block of the merge kernel must call `close`, even if it has nothing to merge.
  static constexpr bool needs_every_block = false;

  TILEWEFT_DEVICE explicit DecodeEpilogue(const Params& params) : params_(params) {}

  TILEWEFT_DEVICE void open() const {}
  TILEWEFT_DEVICE void prepare() const {}
  [[nodiscard]] TILEWEFT_DEVICE Target target_of(const Quad& quad) const { return Target::of(params_.setting, quad); }
  TILEWEFT_DEVICE void write(const Partial& partial, const Target& target) const {
    partial.finish(params_.setting, params_.o_is_aligned, target);
  }
  /// Writes the quads of a `MergedRow` that lie `step` columns apart, from `first` on.
  template <class Row>
  TILEWEFT_DEVICE void write_quads(const Row& row, const Quad& first, int step) const {
    const Matrix& o = params_.setting.o.first;
    Target target = target_of(first);
    const RowEnd end = end_row(params_.setting, first.head, row.totals().running_max, row.totals().sum);
    if (target.lse != nullptr) *target.lse = end.lse;
    const std::int64_t step_bytes = step * o.column_stride * size_of(o.dtype);
    TILEWEFT_NO_UNROLL
    for (int column = first.column; target.columns > 0; column += step, target.columns -= step, target.o += step_bytes)
      row.at(column).store_normalized(end.factor, o, params_.o_is_aligned, target);
  }
  TILEWEFT_DEVICE void close() const {}

 private:
  const Params& params_;
};

}  // namespace tileweft::detail::attention
