#pragma once

#include "kernels/tile/shared_tile.hpp"
#include "tests/instructions/probe.hpp"

// Kernels of one warp a block, for tests of the emulator itself.

namespace tileweft::test {

struct Memories {
  OperandTile<128, Major::k> tile;
  Mbarrier barrier;
};

using WarpBody = void (*)(const ProbeParams& params, Memories& shared);

/// It runs `body`, with a barrier that expects one arrival.
template <int ClusterBlocks>
struct OneWarp : Probe<32, ClusterBlocks> {
  using Shared = Memories;
  static inline WarpBody body = nullptr;

  static void run(const ProbeParams& params, Shared& shared) {
    if (ptx::elect_one()) {
      ptx::init(shared.barrier, 1);
      ptx::fence_barrier_init();
    }
    ptx::sync_warp();
    body(params, shared);
  }
};

/// With 512 words, the first half of which are in the tensor map.
template <int ClusterBlocks = 1>
void run_warps(WarpBody body, int blocks = ClusterBlocks) {
  OneWarp<ClusterBlocks>::body = body;
  probe<OneWarp<ClusterBlocks>>(Words(512), blocks, [](ProbeParams& params) {
    params.map = driver::encode_tensor_map(0, {params.words, 4, {32, 8, 1}, {128, 1024}, {32, 8}});
  });
}

inline void start_load(const ProbeParams& params, Memories& shared, int announced_bytes = 1024) {
  if (!ptx::elect_one()) return;
  ptx::arrive_expecting(shared.barrier, announced_bytes);
  ptx::tma_load(&shared.tile, params.map, {}, shared.barrier);
}

}  // namespace tileweft::test
