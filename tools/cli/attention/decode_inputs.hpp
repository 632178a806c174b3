#pragma once

#include "tools/cli/commands.hpp"
#include "tools/cli/inputs.hpp"
#include "tools/harness/attention/key_cache.hpp"

namespace tileweft::cli {

/// A decode on the host.
struct DecodeData {
  harness::AttentionData attention;
  std::optional<harness::KeyCache> given;  ///< By `--input`.
  int page_size;

  /// On one rank, the cache is as it was given.
  [[nodiscard]] harness::KeyCache cache(int rank, int ranks) const;
};

/// Settles the problem from the flags and the inputs, which must agree.
DecodeData prepare_decode(const DecodeFlags& flags, const Inputs& inputs, Device device);

}  // namespace tileweft::cli
