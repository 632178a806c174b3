// The driver layer, on the static CUDA runtime. The runtime finds libcuda on first use, so Tileweft loads without it.

#include "runtime/driver/cuda.hpp"

#include <bit>
#include <map>

#include "runtime/driver/driver.hpp"

namespace tileweft::detail::driver {
namespace {

/// A launch configuration for the driver API, which launches half a microsecond sooner than the runtime API. It points
/// into itself, so it cannot be copied.
class LaunchConfig {
 public:
  /// `gpu` must be current.
  LaunchConfig(int gpu, const Kernel& kernel, const Grid& grid, Stream stream) {
    thread_local std::map<std::pair<const void*, int>, CUfunction> functions;
    CUfunction& known = functions[{kernel.entry, gpu}];
    if (kernel.is_handle) known = static_cast<CUfunction>(const_cast<void*>(kernel.entry));
    if (known == nullptr) check(cudaGetFuncBySymbol(&known, kernel.entry), "find " + kernel.name);
    function_ = known;
    config_ = {static_cast<unsigned>(grid.blocks),
               1,
               1,
               static_cast<unsigned>(kernel.threads),
               1,
               1,
               static_cast<unsigned>(grid.shared_bytes > 0 ? grid.shared_bytes : kernel.shared_bytes),
               stream,
               attributes_.data(),
               0};
    if (grid.cluster_blocks > 0)
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
    if (grid.dependent)
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  [[nodiscard]] const CUlaunchConfig* get() const { return &config_; }
  [[nodiscard]] CUfunction function() const { return function_; }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    CUlaunchAttribute& attribute = attributes_.at(config_.numAttrs++);
    attribute.id = id;
    return attribute.value;
  }

  std::array<CUlaunchAttribute, 2> attributes_{};
  CUlaunchConfig config_{};
  CUfunction function_ = nullptr;
};

CUtensorMapDataType element_type(const TensorMapLayout& layout) {
  if (layout.rounds_to_tf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  if (layout.element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return layout.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

}  // namespace

int gpu_count() {
  static const int count = [] {
    int found = 0;
    return cudaGetDeviceCount(&found) == cudaSuccess ? found : 0;
  }();
  return count;
}

std::string why_no_gpu() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) return "no NVIDIA driver is installed";
  int count = 0;
  return cudaGetErrorString(cudaGetDeviceCount(&count));
}

GpuInfo gpu_info(int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), "describe the GPU");
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, gpu), "describe the GPU");
  return {.name = properties.name,
          .architecture = properties.major * 10 + properties.minor,
          .sm_count = properties.multiProcessorCount,
          .l2_bytes = static_cast<std::size_t>(properties.l2CacheSize),
          .memory_bytes = properties.totalGlobalMem,
          .memory_bytes_per_second = 2e3 * kilohertz * properties.memoryBusWidth / 8};
}

Versions versions() {
  Versions found;
  cudaDriverGetVersion(&found.driver);
  found.runtime = CUDART_VERSION;
  return found;
}

bool is_memory_of(int gpu, const void* pointer) {
  // Cached by page: the query is a noticeable part of a launch, and a GPU's addresses come in whole pages of 2 MiB.
  thread_local std::array<std::pair<std::uintptr_t, int>, 64> known_pages{};
  const std::pair page(std::bit_cast<std::uintptr_t>(pointer) >> 21U, gpu + 1);
  auto& known = known_pages.at(page.first % known_pages.size());
  if (known == page) return true;
  const OnGpu on(gpu);
  cudaPointerAttributes attributes{};
  // It may fail for the memory of a GPU that this process cannot see. The attributes then say that it is not ours.
  if (cudaPointerGetAttributes(&attributes, pointer) != cudaSuccess) cudaGetLastError();
  if (attributes.type != cudaMemoryTypeDevice) return attributes.type != cudaMemoryTypeUnregistered;
  if (attributes.device == gpu) known = page;
  return attributes.device == gpu;
}

Memory allocate(int gpu, std::size_t bytes) {
  const OnGpu on(gpu);
  void* data = nullptr;
  check_allocation(cudaMalloc(&data, bytes), gpu, bytes);
  return {static_cast<std::byte*>(data), releasing_on(gpu, cudaFree)};
}

Memory allocate_zeroed(int gpu, std::size_t bytes) {
  const OnGpu on(gpu);
  const OutsideCapture outside;
  Memory memory = allocate(gpu, bytes);
  const auto stream = create_stream(gpu);
  fill(gpu, memory.get(), std::byte{0}, bytes, stream.get());
  synchronize(gpu, stream.get());
  return memory;
}

Memory allocate_pinned(int gpu, std::size_t bytes) {
  const OnGpu on(gpu);
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped), "pin host memory");
  return {static_cast<std::byte*>(data), releasing_on(gpu, cudaFreeHost)};
}

void copy_and_wait(int gpu, void* to, const void* from, std::size_t bytes, Stream stream) {
  // The stream may be waiting for another rank's launch, and a copy of pageable memory blocks inside the driver,
  // where it could hold that launch up. So do the waiting first.
  synchronize(gpu, stream);
  const OnGpu on(gpu);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy memory");
  synchronize(gpu, stream);
}

void fill(int gpu, void* to, std::byte value, std::size_t bytes, Stream stream) {
  const OnGpu on(gpu);
  check(cudaMemsetAsync(to, static_cast<int>(value), bytes, stream), "fill memory");
}

std::shared_ptr<CUstream_st> create_stream(int gpu) {
  const OnGpu on(gpu);
  Stream stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, releasing_on(gpu, cudaStreamDestroy)};
}

bool is_default_stream(Stream stream) { return stream == nullptr || stream == cudaStreamLegacy; }

std::pair<std::uint64_t, std::uint64_t> order_name(int gpu, Stream stream) {
  const OnGpu on(gpu);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long number = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &number), "ask about a capture");
  if (status != cudaStreamCaptureStatusNone) return {number + 1, std::bit_cast<std::uintptr_t>(stream)};
  // The stream's handle would not do: it may be reused while the old stream's work is still running.
  check(cudaStreamGetId(stream, &number), "identify a stream");
  return {0, number};
}

std::optional<GraphNode> last_captured(int gpu, Stream stream) {
#if CUDART_VERSION < 13000
  constexpr auto capture_info = cudaStreamGetCaptureInfo_v3;
#else
  constexpr auto capture_info = cudaStreamGetCaptureInfo;
#endif
  const OnGpu on(gpu);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  check(capture_info(stream, &status, &capture, nullptr, &nodes, &edges, &count), "ask about a capture");
  if (status != cudaStreamCaptureStatusActive || count != 1) return std::nullopt;
  return GraphNode{capture, std::bit_cast<std::uintptr_t>(*nodes)};
}

void synchronize(int gpu, Stream stream) {
  const OnGpu on(gpu);
  check(cudaStreamSynchronize(stream), "finish a stream's work");
}

std::function<void()> capture(int gpu, Stream stream, const std::function<void()>& enqueue) {
  const OnGpu on(gpu);
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a graph");
  std::exception_ptr thrown;
  try {
    enqueue();
  } catch (...) {
    thrown = std::current_exception();
  }
  cudaGraph_t recorded = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream, &recorded);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph(recorded, cudaGraphDestroy);
  if (thrown) std::rethrow_exception(thrown);
  check(ended, "end a graph");

  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, graph.get(), 0), "instantiate a graph");
  const std::shared_ptr<CUgraphExec_st> executable(instance, releasing_on(gpu, cudaGraphExecDestroy));
  check(cudaGraphUpload(instance, stream), "upload a graph");
  return [gpu, stream, executable] {
    const OnGpu on_owner(gpu);
    check(cudaGraphLaunch(executable.get(), stream), "launch a graph");
  };
}

TensorMap encode_tensor_map(int gpu, const TensorMapLayout& layout) {
  static const auto encode = from_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const OnGpu on(gpu);
  std::array<cuuint64_t, 5> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 5> box{1, 1, 1, 1, 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  std::ranges::copy(layout.sizes, sizes.begin());
  std::ranges::copy(layout.stride_bytes, strides.begin());
  std::ranges::copy(layout.box, box.begin());
  CUtensorMap map{};
  const CUresult status = encode(&map, element_type(layout), layout.rank, layout.data, sizes.data(), strides.data(),
                                 box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::driver, "CUDA refused a tensor map of sizes {} (error {})",
         shape_text(Dims(std::span(layout.sizes).first(layout.rank))), static_cast<int>(status));
  }
  return std::bit_cast<TensorMap>(map);
}

TensorMap encode_im2col_map(int gpu, const Im2colLayout& layout) {
  static const auto encode = from_driver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const OnGpu on(gpu);
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 3> strides{};
  std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  std::ranges::copy(layout.sizes, sizes.begin());
  std::ranges::copy(layout.stride_bytes, strides.begin());
  std::ranges::copy(layout.steps, steps.begin() + 1);
  CUtensorMap map{};
  check(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, layout.data, sizes.data(), strides.data(), layout.lower.data(),
               layout.upper.data(), 64, 64, steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encode an im2col tensor map");
  return std::bit_cast<TensorMap>(map);
}

void load_kernel(int gpu, const Kernel& kernel) {
  const OnGpu on(gpu);
  const OutsideCapture outside;
  const std::string action = "load " + kernel.name;
  cudaFuncAttributes attributes{};
  if (kernel.entry != nullptr) check(cudaFuncGetAttributes(&attributes, kernel.entry), action);
  if (attributes.maxThreadsPerBlock < kernel.threads) {
    fail(ErrorKind::unsupported,
         "{}: its file was not compiled for this GPU; Hopper needs nvcc's -gencode=arch=compute_90a,code=sm_90a, and "
         "other GPUs need their own architecture or compute_80",
         kernel.name);
  }
  // Two kernels may be the same code.
  if (std::cmp_less_equal(kernel.shared_bytes, attributes.maxDynamicSharedSizeBytes)) return;
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(kernel.shared_bytes)),
        action);
  // L1 must not take the shared memory that a block leaves, or the next kernel could not start beside it.
  if (kernel.tiers.first < Tier::sm90) return;
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        action);
}

int resident_clusters(int gpu, const Kernel& kernel, int cluster_blocks) {
  const OnGpu on(gpu);
  const OutsideCapture outside;
  const LaunchConfig config(gpu, kernel, {cluster_blocks, cluster_blocks}, nullptr);
  const auto count = from_driver<decltype(cuOccupancyMaxActiveClusters)>("cuOccupancyMaxActiveClusters");
  int clusters = 0;
  check(count(&clusters, config.function(), config.get()), "count the clusters that fit");
  return clusters;
}

void launch(int gpu, const Kernel& kernel, const Grid& grid, const void* params, Stream stream) {
  const OnGpu on(gpu);
  static const auto start = from_driver<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  const LaunchConfig config(gpu, kernel, grid, stream);
  void* argument = const_cast<void*>(params);
  check(start(config.get(), config.function(), &argument, nullptr), "launch a kernel");
}

}  // namespace tileweft::detail::driver
