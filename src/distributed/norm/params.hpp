#pragma once

#include "norm/params.hpp"
#include "tileweft/device/handle.hpp"

namespace tileweft::detail::distributed {

/// `x` is this rank's term, and the sum is written even without a residual. Rows travel as whole octets.
struct OneShotNormParams : NormProblem {
  Call call;
  int slot_packets;  ///< The size of one sender's slot in the inbox.
  bool is_aligned;   ///< Whether every matrix's rows are whole vectors of eight elements.
  /// The next kernel may start early under PDL only where it cannot take SMs that another rank needs.
  bool lets_next_kernel_start;
};

}  // namespace tileweft::detail::distributed
