#pragma once

#include <cstddef>
#include <optional>

struct CUstream_st;

namespace tileweft {

/// The same type as `cudaStream_t`.
using Stream = CUstream_st*;

/// Scratch memory on the operation's device. It may hold anything, and start at any address.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Where an operation runs. A `cudaStream_t` converts to it. The CPU back end ignores the stream, and has
/// finished when the call returns.
struct Launch {
  /// The default is CUDA's default stream, or the world's own stream for an operation across ranks.
  std::optional<Stream> stream;
  /// Scratch memory for the call. If none is given, a call that needs some borrows it from a stream-ordered pool.
  Workspace workspace;
  /// The most SMs (CPU: threads) to occupy, or 0 for all. A GPU call takes at least two.
  int sm_limit = 0;

  Launch() = default;
  Launch(Stream stream, Workspace workspace = {}, int sm_limit = 0)
      : stream(stream), workspace(workspace), sm_limit(sm_limit) {}
};

}  // namespace tileweft
