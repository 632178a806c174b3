#pragma once

#include "attention/common/partial.hpp"
#include "attention/decode/params.hpp"

namespace tileweft::detail::attention {

/// The epilogue of a decode on one rank: normalises merged results and stores them. In both decode kernels, every
/// thread that may write has an epilogue object.
///
/// All those threads call `open` in the main kernel, and `close` in the merge kernel. A warp calls `prepare` before
/// `write`. Only `target_of` may be called before the PDL wait for the previous kernel.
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
  TILEWEFT_DEVICE void close() const {}

 private:
  const Params& params_;
};

}  // namespace tileweft::detail::attention
