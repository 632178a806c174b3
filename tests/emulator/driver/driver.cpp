// The driver of the emulated GPUs. It refuses what the real one refuses.

#include "runtime/driver/driver.hpp"

#include <cstring>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "runtime/driver/context.hpp"
#include "runtime/fail.hpp"
#include "tests/emulator/driver/node.hpp"
#include "tests/emulator/streams.hpp"

struct CUstream_st {
  std::atomic<bool> is_taken = false;
};

namespace tileweft::detail::driver {
namespace {

void insist(bool holds, const char* rule) {
  if (!holds) fail(ErrorKind::driver, "the emulated driver needs {}", rule);
}

/// As `cudaFree` does.
Memory freed_when_idle(int gpu, const Memory& memory) {
  const OnGpu on(gpu);
  return {memory.get(), releasing_on(gpu, [gpu, memory](void* /*data*/) { emulator::wait_for_gpu(gpu); })};
}

}  // namespace

int gpu_count() { return static_cast<int>(emulator::node().gpus.size()); }
std::string why_no_gpu() { return {}; }

GpuInfo gpu_info(int /*gpu*/) {
  return {.name = "emulator",
          .architecture = 90,
          .sm_count = emulator::sm_count(),
          .l2_bytes = 0,
          .memory_bytes = 1U << 31U,
          .memory_bytes_per_second = 400e9};
}

Versions versions() { return {}; }

bool is_memory_of(int gpu, const void* pointer) {
  const emulator::Allocation* const found = emulator::find_allocation(pointer);
  return found != nullptr && (found->owner == gpu || found->owner == emulator::host);
}

Memory allocate(int gpu, std::size_t bytes) { return freed_when_idle(gpu, emulator::allocate_global(gpu, bytes)); }

Memory allocate_zeroed(int gpu, std::size_t bytes) {
  Memory memory = allocate(gpu, bytes);
  std::memset(memory.get(), 0, bytes);
  return memory;
}

Memory allocate_pinned(int gpu, std::size_t bytes) {
  return freed_when_idle(gpu, emulator::allocate_global(emulator::host, bytes));
}

Memory allocate_on_stream(int gpu, std::size_t bytes, Stream stream) {
  const Memory memory = emulator::allocate_global(gpu, bytes);
  // It is full of NaN again at each replay of a graph.
  emulator::enqueue(gpu, stream, emulator::Chore{[=] { std::memset(memory.get(), 0xFF, bytes); }});
  return {memory.get(), [=](std::byte* /*data*/) { emulator::enqueue(gpu, stream, emulator::Chore{[memory] {}}); }};
}

void copy_and_wait(int gpu, void* to, const void* from, std::size_t bytes, Stream stream) {
  emulator::run_and_wait(gpu, stream, [&] {
    const bool is_upload = emulator::is_global(to);
    emulator::touch_from_stream({static_cast<const std::byte*>(is_upload ? to : from), bytes},
                                is_upload ? emulator::Way::write : emulator::Way::read);
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  });
}

void fill(int gpu, void* to, std::byte value, std::size_t bytes, Stream stream) {
  emulator::enqueue(gpu, stream, [=] {
    emulator::touch_from_stream({static_cast<std::byte*>(to), bytes}, emulator::Way::write);
    std::memset(to, static_cast<int>(value), bytes);
  });
}

/// Like CUDA, it reuses the handles of destroyed streams. That also keeps the race detector's clocks short.
std::shared_ptr<CUstream_st> create_stream(int gpu) {
  const OnGpu on(gpu);
  static std::array<CUstream_st, 256> streams;
  auto* const free = std::ranges::find_if(streams, [](CUstream_st& stream) { return !stream.is_taken.exchange(true); });
  insist(free != streams.end(), "at most 256 streams");
  return {free, [](CUstream_st* stream) { stream->is_taken = false; }};
}

bool is_default_stream(Stream stream) { return stream == nullptr; }
/// Graphs are replayed on the stream that captured them.
std::pair<std::uint64_t, std::uint64_t> order_name(int /*gpu*/, Stream stream) {
  return {0, std::bit_cast<std::uintptr_t>(stream)};
}

std::optional<GraphNode> last_captured(int gpu, Stream stream) { return emulator::last_recorded(gpu, stream); }

void synchronize(int gpu, Stream stream) {
  const OnGpu on(gpu);
  emulator::wait_for_stream(gpu, stream);
}

std::function<void()> capture(int gpu, Stream stream, const std::function<void()>& enqueue) {
  return [gpu, stream, graph = emulator::record(gpu, stream, enqueue)] {
    for (const emulator::Work& work : graph) emulator::enqueue(gpu, stream, work);
  };
}

TensorMap encode_tensor_map(int /*gpu*/, const TensorMapLayout& layout) {
  insist(std::bit_cast<std::uintptr_t>(layout.data) % 16 == 0, "a tensor map to start at a multiple of 16 bytes");
  for (const std::int64_t size : std::span(layout.sizes).first(layout.rank))
    insist(size > 0 && size <= 1LL << 32, "sizes from 1 to 2^32");
  for (const std::int64_t stride : layout.stride_bytes) {
    insist(stride >= 0 && stride % 16 == 0 && stride < 1LL << 40, "strides that are multiples of 16 below 2^40");
  }
  for (const int side : layout.box) insist(side > 0 && side <= 256, "a box of 1 to 256 elements a side");
  const int line = layout.box[0] * layout.element_bytes;
  insist(line % 16 == 0 && line <= 128, "a box whose lines are whole vectors, within the swizzle's width");
  TensorMap map{};
  static_assert(sizeof layout <= sizeof map);
  std::memcpy(map.opaque.data(), &layout, sizeof layout);
  return map;
}

TensorMap encode_im2col_map(int /*gpu*/, const Im2colLayout& layout) {
  const std::array strides{layout.stride_bytes[0], layout.stride_bytes[1], layout.stride_bytes[2], std::int64_t{0}};
  TensorMap map = encode_tensor_map(
      0, {layout.data, 2, {layout.sizes[0], layout.sizes[1], layout.sizes[2], layout.sizes[3]}, strides, {64, 64}, 4});
  for (int axis = 0; axis < 2; ++axis) {
    for (const int corner : {layout.lower.at(axis), layout.upper.at(axis)})
      insist(corner >= -128 && corner <= 127, "corners from -128 to 127");
    insist(layout.steps.at(axis) >= 1 && layout.steps.at(axis) <= 8, "steps from 1 to 8");
    insist(layout.lower.at(axis) < layout.sizes.at(axis + 1) + layout.upper.at(axis), "a filter that has a position");
  }
  std::memcpy(map.opaque.data(), &layout, sizeof layout);
  return map;
}

void load_kernel(int gpu, const Kernel& kernel) {
  const OnGpu on(gpu);
  insist(std::cmp_less_equal(kernel.shared_bytes, capabilities_of(kernel.tiers.first).shared_bytes),
         "no more shared memory than every GPU of a kernel's tier has");
  insist(kernel.threads % warp_size == 0 && kernel.threads <= 1024, "at most 1024 threads a block, in whole warps");
  insist(kernel.params_bytes <= 4096, "at most 4 KiB of parameters");
}

int resident_clusters(int gpu, const Kernel& kernel, int cluster_blocks) {
  const std::vector<int>& gpcs = emulator::node().gpus.at(gpu).gpcs;
  int clusters = 0;
  for (const int sms : gpcs.empty() ? std::vector{emulator::sm_count()} : gpcs)
    clusters += sms * kernel.blocks_per_sm / cluster_blocks;
  return clusters;
}

void launch(int gpu, const Kernel& kernel, const Grid& grid, const void* params, Stream stream) {
  const OnGpu on(gpu);
  const Grid shape{grid.blocks, std::max(grid.cluster_blocks, 1), grid.dependent};
  insist(shape.cluster_blocks <= 8, "at most 8 blocks a cluster");
  insist(shape.blocks > 0 && shape.blocks % shape.cluster_blocks == 0, "a grid of one or more whole clusters");
  std::vector<TensorMap> copy(ceil_div(kernel.params_bytes, sizeof(TensorMap)));
  std::memcpy(copy.data(), params, kernel.params_bytes);
  insist(resident_clusters(gpu, kernel, shape.cluster_blocks) > 0, "a cluster to fit in a GPC");
  insist(std::cmp_less_equal(grid.shared_bytes, kernel.shared_bytes), "no more shared memory than the kernel has");
  Kernel sized = kernel;
  if (grid.shared_bytes > 0) sized.shared_bytes = grid.shared_bytes;
  emulator::enqueue(gpu, stream, emulator::Grid{.kernel = sized, .params = copy, .shape = shape, .gpu = gpu});
}

}  // namespace tileweft::detail::driver
