#pragma once

#include "distributed/common/transfer.hpp"

namespace tileweft::detail::distributed {

/// What the `GemmCommunication` parts of all fused GEMMs share.
struct FusedCommunication {
  /// The next kernel may not start early. It could take SMs that another rank on this GPU still needs.
  TILEWEFT_DEVICE static void after_last_load() {}

  TILEWEFT_DEVICE static void close(const auto& params) { Transfer::close(params.protocol.transfer); }
};

}  // namespace tileweft::detail::distributed
