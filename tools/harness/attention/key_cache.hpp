#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tileweft/decode.hpp"
#include "tools/harness/attention/attention_data.hpp"

// A decode is defined by an attention whose lengths vary. These turn its keys and values into a cache, and back.

namespace tileweft::harness {

/// The tensors of a cache, all on one device.
struct KeyCache {
  Array k;
  Array v;
  Array lengths;
  std::optional<Array> table = std::nullopt;

  /// A copy of one that is on the host.
  [[nodiscard]] KeyCache on(Device device, Storage storage = {}) const;
  [[nodiscard]] double bytes() const;
  /// Those of `plain`, with these lists.
  [[nodiscard]] DecodeOptions options(const AttentionOptions& plain) const;
};

struct Paging {
  int page_size = 0;       ///< With 0, the cache is contiguous.
  int least_capacity = 0;  ///< Of a sequence.
  int least_pages = 0;
};

/// How many keys of each sequence each rank holds.
using KeyShares = std::vector<std::vector<int>>;

KeyShares even_shares(const AttentionSpec::Side& keys, int ranks);

/// That rank's part of the keys and values, on the host. Pages are shuffled. Slots that hold no key are NaN, and
/// entries of the table that name no page are -1.
KeyCache cache_of(const AttentionData& data, const KeyShares& shares, int rank, const Paging& paging);

/// The keys and values of a cache on the host, end to end. Those that have no page are 0.
AttentionData::Given contents_of(const KeyCache& cache);

}  // namespace tileweft::harness
