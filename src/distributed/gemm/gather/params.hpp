#pragma once

#include <algorithm>

#include "comm/collectives/sum.hpp"
#include "comm/split.hpp"
#include "distributed/common/transfer_params.hpp"

namespace tileweft::detail::distributed {

/// How the shards of an operand travel. Each rank has a padded copy of the whole, with its own shard in place, and
/// every heap has room for one.
///
///                      send                     receive
///     push             to every other heap      (the heap is the copy)
///     pull             (the heap is the copy)   from every other heap
///     host memory      either of those          to a copy on the GPU, which the loop can read again and again
///
/// A parcel is a chunk of a shard's rows, for the rank that is `distance` below its owner. So no two ranks use the same
/// peer at once. Parcels are numbered as the loop needs them: if rows are split, shard by shard from the next rank's
/// on, and if K is, chunk by chunk.
struct Gathering {
  static constexpr std::string_view kernel = "gather_couriers";

  struct Parcel {
    int batch;
    int distance;
    int chunk;
  };

  RelayParams relay = {};
  Matrix whole;
  comm::Split<int> split;
  bool splits_k;
  bool pulls;
  int chunk_rows = 1;
  int chunks = 0;  ///< In the longest shard. A shorter one's last may be empty.

  /// A shard that is pulled is sent once for all.
  [[nodiscard]] constexpr int distances(Leg leg) const {
    return leg == Leg::send && pulls ? 1 : relay.call.world.size - 1;
  }

  [[nodiscard]] constexpr Parcel parcel(Leg leg, int number) const {
    const int inner = splits_k ? distances(leg) : chunks;
    const int outer = splits_k ? chunks : distances(leg);
    const int fast = number % inner;
    const int slow = number / inner % outer;
    return {number / inner / outer, (splits_k ? fast : slow) + 1, splits_k ? slow : fast};
  }

  /// The inverse.
  [[nodiscard]] constexpr int number(Leg leg, Parcel parcel) const {
    const int place = distances(leg) == 1 ? 0 : parcel.distance - 1;
    return parcel.batch * chunks * distances(leg) +
           (splits_k ? parcel.chunk * distances(leg) + place : place * chunks + parcel.chunk);
  }

  /// What a parcel holds of `owner`'s shard.
  [[nodiscard]] constexpr comm::Rectangle contents(Parcel parcel, int owner) const {
    const int begin = split.begin(owner);
    const int size = split.end(owner) - begin;
    const int first = parcel.chunk * chunk_rows;
    const int rows = std::min(int{chunk_rows}, (splits_k ? static_cast<int>(whole.rows) : size) - first);
    return splits_k ? comm::Rectangle{parcel.batch, first, begin, rows, size}
                    : comm::Rectangle{parcel.batch, begin + first, 0, rows, static_cast<int>(whole.columns)};
  }
};

struct GatherParams {
  static constexpr std::string_view name = "gather_gemm";

  LoopParams loop;
  StoreParams store;
  Gathering route;
  bool gathers_a;  ///< Whether the gathered operand is the loop's A or its B.
};

}  // namespace tileweft::detail::distributed
