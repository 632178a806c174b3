#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "kernels/gemm_params.hpp"
#include "tileweft/detail/segment.hpp"
#include "world/split.hpp"

namespace tileweft::detail {

/// How shards travel in a fused all-gather. Every heap holds the whole operand, padded, and each rank copies its own
/// rows to the same place in every other, in parcels numbered
///
///     for each batch,  for distance 1 to ranks - 1,  for each chunk of the shard
///
/// Parcel p goes to the rank that is `distance` below the sender, is carried by worker p % workers, and is that
/// worker's step p / workers. So a rank receives the rows just after its own first, and computes them first, and no
/// two ranks send to the same peer at once. A parcel has the same number for its sender and its receiver.
struct GatherPlan {
  struct Parcel {
    int batch;
    int distance;
    int chunk;
  };

  Split<int> rows;
  int batches;
  int ranks;
  int workers;
  int chunk_bytes;
  int chunks;  ///< In the longest shard. A shorter one's last may be empty.
  std::int64_t row_bytes;

  [[nodiscard]] constexpr int parcels() const { return chunks * (ranks - 1) * batches; }

  [[nodiscard]] constexpr Parcel parcel(int number) const {
    const int shard = number / chunks;
    return {.batch = shard / (ranks - 1), .distance = shard % (ranks - 1) + 1, .chunk = number % chunks};
  }

  /// How many of its parcels `rank` needs before it has the rows from `begin` up to `end` of `batch`.
  [[nodiscard]] constexpr int parcels_until(int rank, int batch, int begin, int end) const {
    end = std::min(end, rows.size());
    // Rows arrive in a circle that ends just before the rank's own.
    const int last = begin < rows.begin(rank) ? std::min(end, rows.begin(rank)) - 1 : end - 1;
    if (begin >= end || row_bytes == 0) return 0;
    const int sender = rows.owner(last);
    if (sender == rank) return 0;
    const int distance = sender > rank ? sender - rank : sender - rank + ranks;
    const std::int64_t bytes = (last + 1 - rows.begin(sender)) * row_bytes;
    return (batch * (ranks - 1) + distance - 1) * chunks + static_cast<int>(ceil_div(bytes, chunk_bytes));
  }
};

/// Nothing, if there would be too many parcels to number. `whole` is the operand's padded layout.
inline std::optional<GatherPlan> plan_gather(const Matrix& whole, int ranks, int workers) {
  const Split rows(static_cast<int>(whole.rows), ranks);
  const std::int64_t row_bytes = whole.row_stride * size_of(whole.dtype);
  const std::int64_t shard_bytes = rows.longest() * row_bytes;
  // Small shards are spread over all workers. In large ones, 32 KiB makes the cost of a report negligible.
  constexpr std::int64_t smallest = 4 << 10;
  const std::int64_t chunk_bytes =
      std::clamp(round_up(ceil_div(shard_bytes, workers), smallest), smallest, 8 * smallest);
  const std::int64_t chunks = ceil_div(shard_bytes, chunk_bytes);
  if (static_cast<double>(whole.batches) * ranks * static_cast<double>(chunks) > 0x1p30) return std::nullopt;
  return GatherPlan{.rows = rows,
                    .batches = static_cast<int>(whole.batches),
                    .ranks = ranks,
                    .workers = workers,
                    .chunk_bytes = static_cast<int>(chunk_bytes),
                    .chunks = static_cast<int>(chunks),
                    .row_bytes = row_bytes};
}

struct GatherParams {
  static constexpr std::string_view name = "all_gather_gemm";

  LoopParams loop;
  StoreParams store;
  Call call;
  GatherPlan plan;
  bool gathers_a;  ///< Whether the gathered operand is the loop's A or its B.
};

}  // namespace tileweft::detail
