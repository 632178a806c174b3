#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "runtime/driver/kernel_table.hpp"
#include "runtime/driver/map_layouts.hpp"
#include "tileweft/launch.hpp"

// All that the host asks of CUDA. One implementation is linked: cuda.cpp, absent.cpp or the emulator's. Calls name
// their GPU, leave the thread's current one as it was, and throw `Error`.

namespace tileweft::detail::driver {

struct GpuInfo {
  std::string name;
  int architecture = 0;  ///< 90 for compute capability 9.0.
  int sm_count = 0;
  std::size_t l2_bytes = 0;
  std::size_t memory_bytes = 0;
  double memory_bytes_per_second = 0;  ///< At its peak.
};

/// Memory that frees itself.
using Memory = std::shared_ptr<std::byte>;

int gpu_count();
/// When `gpu_count` is 0, the reason.
std::string why_no_gpu();
GpuInfo gpu_info(int gpu);
/// CUDA's versions, as 13010 for 13.1. Each is 0 if there is none.
struct Versions {
  int driver = 0;
  int runtime = 0;
};
Versions versions();
/// Whether kernels on `gpu` may take `pointer` as their own memory.
bool is_memory_of(int gpu, const void* pointer);

/// Freeing GPU or pinned memory waits for every kernel on the GPU.
Memory allocate(int gpu, std::size_t bytes);
/// The same, full of zeros. It may be called while a graph is being captured.
Memory allocate_zeroed(int gpu, std::size_t bytes);
/// Host memory that every GPU reaches at the same address.
Memory allocate_pinned(int gpu, std::size_t bytes);
/// Stream-ordered memory, for the work that is enqueued on `stream` while the result lives. It never waits for another
/// stream, or makes this stream depend on one. During a capture, it belongs to the graph for the graph's lifetime.
Memory allocate_on_stream(int gpu, std::size_t bytes, Stream stream);
/// Copies between host and GPU after the earlier work on `stream`, and waits for the copy.
void copy_and_wait(int gpu, void* to, const void* from, std::size_t bytes, Stream stream);
/// Sets every byte, in order on `stream`.
void fill(int gpu, void* to, std::byte value, std::size_t bytes, Stream stream);

/// A stream that does not wait for the default one.
std::shared_ptr<CUstream_st> create_stream(int gpu);
/// Whether `stream` is the one that all threads share unless they name another.
bool is_default_stream(Stream stream);
/// A key under which all enqueued work runs in order. A stream has one key, and another for each graph that it
/// captures.
std::pair<std::uint64_t, std::uint64_t> order_name(int gpu, Stream stream);
/// A node of a graph that is being captured. No two nodes ever have the same name.
using GraphNode = std::pair<std::uint64_t, std::uintptr_t>;
/// While `stream` is capturing, the node that its next work will follow, if there is exactly one.
std::optional<GraphNode> last_captured(int gpu, Stream stream);
void synchronize(int gpu, Stream stream);
/// Records what `enqueue` gives to `stream` as a graph. The result replays it there.
std::function<void()> capture(int gpu, Stream stream, const std::function<void()>& enqueue);

TensorMap encode_tensor_map(int gpu, const TensorMapLayout& layout);
TensorMap encode_im2col_map(int gpu, const Im2colLayout& layout);
/// Makes a kernel ready to launch.
void load_kernel(int gpu, const Kernel& kernel);
/// How many clusters of a loaded kernel the GPU holds at once. Cards of one model differ, so no plan may depend on it.
int resident_clusters(int gpu, const Kernel& kernel, int cluster_blocks);
void launch(int gpu, const Kernel& kernel, const Grid& grid, const void* params, Stream stream);

}  // namespace tileweft::detail::driver
