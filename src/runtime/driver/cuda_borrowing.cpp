// Temporary memory for one call, both on a running stream and during graph capture.

#include <atomic>
#include <bit>
#include <limits>
#include <map>
#include <mutex>

#include "runtime/driver/cuda.hpp"
#include "runtime/driver/driver.hpp"

namespace tileweft::detail::driver {
namespace {

/// Our own pool, because the default one may make a stream wait for another's free. Between ranks that share a
/// GPU, that is a deadlock.
cudaMemPool_t pool_of(int gpu) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  if (const auto found = pools.find(gpu); found != pools.end()) return found->second;

  const OutsideCapture outside;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = gpu;
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
  int allow = 0;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &allow), "set up a memory pool");
  std::uint64_t keep = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep), "set up a memory pool");
  return pools[gpu] = pool;
}

/// The temporary memory of captured graphs. A pool would add allocation nodes, and the driver (580 at least) at times
/// queues such a graph behind another stream's, which deadlocks ranks that share a GPU. Nothing is freed, since freeing
/// waits for every kernel. Instead a block is reused by later calls in its graph, and by another graph once its own has
/// been destroyed.
class GraphMemory {
 public:
  Memory lend(int gpu, std::size_t bytes, Stream stream, cudaGraph_t graph) {
    const OutsideCapture outside;
    const std::scoped_lock lock(mutex_);
    const Size size(gpu, std::bit_ceil(bytes));  // Few sizes keep few blocks idle.
    const Order order = order_name(gpu, stream);
    Block& block = find(size, order);
    if (!block.has_graph) give_to(graph, block);
    block.order = order;
    return {block.lease, block.memory.get()};
  }

 private:
  using Size = std::pair<int, std::size_t>;
  using Order = std::pair<std::uint64_t, std::uint64_t>;

  struct Block {
    Memory memory;
    Order order;
    std::atomic<bool> has_graph = false;
    std::shared_ptr<int> lease = std::make_shared<int>();  ///< Shared with the call that is using it.
  };

  Block& find(Size size, Order order) {
    for (auto [at, end] = blocks_.equal_range(size); at != end; ++at) {
      Block& block = at->second;
      if (block.lease.use_count() == 1 && (!block.has_graph || block.order == order)) return block;
    }
    return blocks_.emplace(size, allocate(size.first, size.second))->second;
  }

  static void give_to(cudaGraph_t graph, Block& block) {
    const auto release = [](void* given) { static_cast<Block*>(given)->has_graph = false; };
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(&object, &block, release, 1, cudaUserObjectNoDestructorSync), "give a graph memory");
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "give a graph memory");
    block.has_graph = true;
  }

  std::mutex mutex_;
  std::multimap<Size, Block> blocks_;
};

}  // namespace

Memory allocate_on_stream(int gpu, std::size_t bytes, Stream stream) {
  const OnGpu on(gpu);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "ask about a capture");
  if (status == cudaStreamCaptureStatusActive) {
    static auto& for_graphs = *new GraphMemory;  // Never freed: a graph may outlive all else.
    return for_graphs.lend(gpu, bytes, stream, graph);
  }
  void* data = nullptr;
  check_allocation(cudaMallocFromPoolAsync(&data, bytes, pool_of(gpu), stream), gpu, bytes);
  return {static_cast<std::byte*>(data), releasing_on(gpu, [stream](void* memory) { cudaFreeAsync(memory, stream); })};
}

}  // namespace tileweft::detail::driver
