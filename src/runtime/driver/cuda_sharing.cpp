#include <fcntl.h>

#include <bit>

#include "runtime/arithmetic.hpp"
#include "runtime/driver/cuda.hpp"
#include "runtime/driver/sharing.hpp"

namespace tileweft::detail::driver {
namespace {

constexpr auto as_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp shareable_on(int gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = as_descriptor;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu;
  return properties;
}

std::size_t in_whole_pages(int gpu, std::size_t bytes) {
  const CUmemAllocationProp properties = shareable_on(gpu);
  std::size_t page = 0;
  check(TILEWEFT_FROM_DRIVER(cuMemGetAllocationGranularity)(&page, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "find the size of a page");
  return round_up(std::max<std::size_t>(bytes, 1), page);
}

/// Releases its handle when destroyed. A mapping or a descriptor keeps the memory alive after that.
struct AllocationHandle {
  AllocationHandle() = default;
  AllocationHandle(const AllocationHandle&) = delete;
  AllocationHandle& operator=(const AllocationHandle&) = delete;
  ~AllocationHandle() {
    if (value != 0) release(value);
  }

  decltype(cuMemRelease)* release = TILEWEFT_FROM_DRIVER(cuMemRelease);
  CUmemGenericAllocationHandle value = 0;
};

}  // namespace

GpuName gpu_name(int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), "describe the GPU");
  return std::bit_cast<GpuName>(properties.uuid);
}

std::optional<PeerLink> link_to(int gpu, const GpuName& peer) {
  for (int other = 0; other < gpu_count(); ++other) {
    if (gpu_name(other) != peer) continue;
    int has_access = 0;
    int has_atomics = 0;
    check(cudaDeviceCanAccessPeer(&has_access, gpu, other), "ask about peer access");
    if (has_access == 0) return PeerLink{false, false};
    check(cudaDeviceGetP2PAttribute(&has_atomics, cudaDevP2PAttrNativeAtomicSupported, gpu, other),
          "ask about atomics");
    return PeerLink{true, has_atomics != 0};
  }
  return std::nullopt;
}

Host host_of(int /*gpu*/, const Host& here) { return here; }

void synchronize_gpu(int gpu) {
  const OnGpu on(gpu);
  check(cudaDeviceSynchronize(), "finish the GPU's work");
}

Descriptor create_shareable(int gpu, std::size_t bytes) {
  const OnGpu on(gpu);
  const CUmemAllocationProp properties = shareable_on(gpu);
  AllocationHandle handle;
  const CUresult status = TILEWEFT_FROM_DRIVER(cuMemCreate)(&handle.value, in_whole_pages(gpu, bytes), &properties, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) check_allocation(cudaErrorMemoryAllocation, gpu, bytes);
  check(status, "allocate memory that processes can share");
  int number = -1;
  check(TILEWEFT_FROM_DRIVER(cuMemExportToShareableHandle)(&number, handle.value, as_descriptor, 0), "export memory");
  ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return Descriptor(number);
}

Memory map_shareable(int gpu, const Descriptor& memory, std::size_t bytes) {
  const OnGpu on(gpu);
  const std::size_t size = in_whole_pages(gpu, bytes);
  AllocationHandle handle;
  check(TILEWEFT_FROM_DRIVER(cuMemImportFromShareableHandle)(
            &handle.value, std::bit_cast<void*>(std::intptr_t{memory.get()}), as_descriptor),
        "import a rank's memory");
  CUdeviceptr address = 0;
  check(TILEWEFT_FROM_DRIVER(cuMemAddressReserve)(&address, size, 0, 0, 0), "reserve addresses");
  const Memory addresses(std::bit_cast<std::byte*>(address), [=, give_back = TILEWEFT_FROM_DRIVER(cuMemAddressFree)](
                                                                 std::byte* /*data*/) { give_back(address, size); });
  check(TILEWEFT_FROM_DRIVER(cuMemMap)(address, size, 0, handle.value, 0), "map a rank's memory");
  const auto unmap = [address, size, addresses](void* /*data*/) {
    cudaDeviceSynchronize();
    TILEWEFT_FROM_DRIVER(cuMemUnmap)(address, size);
  };
  Memory mapping(addresses.get(), releasing_on(gpu, unmap));
  const CUmemAccessDesc access{shareable_on(gpu).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(TILEWEFT_FROM_DRIVER(cuMemSetAccess)(address, size, &access, 1), "get peer access to a rank's memory");
  return mapping;
}

Memory pin(int gpu, const Memory& host, std::size_t bytes) {
  const OnGpu on(gpu);
  check(cudaHostRegister(host.get(), bytes, cudaHostRegisterPortable | cudaHostRegisterMapped), "pin host memory");
  const auto unpin = [host](void* data) {
    cudaDeviceSynchronize();
    cudaHostUnregister(data);
  };
  Memory pinned(host.get(), releasing_on(gpu, unpin));
  void* on_gpu = nullptr;
  check(cudaHostGetDevicePointer(&on_gpu, host.get(), 0), "map host memory");
  if (on_gpu != host.get())
    fail(ErrorKind::unsupported, "cuda:{} cannot reach host memory at the host's addresses", gpu);
  return pinned;
}

}  // namespace tileweft::detail::driver
