#pragma once

#include <cstdint>

#include "runtime/device.hpp"
#include "tileweft/world.hpp"

// The steps that the patterns of remote access are made of. On a GPU, each is a kernel on the device API.

namespace tileweft::harness {

/// The unit that steps move.
struct alignas(16) WordPair {
  std::uint64_t first;
  std::uint64_t second;

  friend constexpr bool operator==(const WordPair&, const WordPair&) = default;
};

/// Contents that can be checked without a copy: each word is `step` above the last.
struct Progression {
  std::uint64_t start = 0;
  std::uint64_t step = 0;
  std::uint64_t rank_step = 0;

  [[nodiscard]] constexpr WordPair at(int rank, std::int64_t pair) const {
    const std::uint64_t word = start + rank * rank_step + 2 * pair * step;
    return {word, word + step};
  }
};

enum class Addend : std::uint8_t { f16, bf16, f32, i32, i64 };

struct RemoteStep {
  enum class Kind : std::uint8_t {
    store,     ///< Writes `values`.
    load,      ///< Counts the pairs that are as `values`.
    get,       ///< Into `local`.
    put,       ///< From it.
    add,       ///< Adds 1 to each element.
    exchange,  ///< Swaps `values` in, and the old ones into `local`.
  };
  static constexpr int threads = 256;

  Kind kind;
  WordPair* symmetric;
  WordPair* local = nullptr;
  std::int64_t pairs = 0;  ///< For each peer.
  /// The peers are so many ranks from `first_peer` on, around the ring, and each has the next `pairs` of the memory.
  int first_peer = 0;
  int peers = 1;
  Progression values = {};
  Addend addend = Addend::f16;
  /// Whether it is a message to the next rank, through its memory or this one's. Those of `load` and `store` are copies
  /// too, thread by thread, from `local` to `received`.
  bool is_message = false;
  WordPair* received = nullptr;
  Signal* channels = nullptr;       ///< Two for each block.
  std::uint32_t* counts = nullptr;  ///< One for each warp.
};

struct RemoteParams {
  DeviceHandle world;
  RemoteStep step;
};

/// The most blocks that a step has on each SM.
inline constexpr int remote_blocks_per_sm = 2;

/// On the world's stream. The CPU has one count, and one block.
void enqueue(const World& world, const RemoteStep& step);

}  // namespace tileweft::harness
