#pragma once

#include "attention/common/partial.hpp"
#include "attention/decode/params.hpp"

namespace tileweft::detail::attention {

/// Where a decode's results go on one rank. Both of its kernels give every thread that may write a sink.
///
/// The first kernel `open`s it, and the merging one `close`s it, each with all those threads. A warp `prepare`s before
/// it writes. All but `aim` come after the wait for the earlier kernel.
template <DecodeForm Form>
class DecodeEpilogue {
 public:
  using Params = DecodeParams;
  using Target = QuadTarget;
  /// Whether every block must close it.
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
