#include "tools/harness/comm/rivals.hpp"

#include <dlfcn.h>

#include "comm/bootstrap/rounds.hpp"
#include "comm/heap/host_meeting.hpp"
#include "runtime/driver/context.hpp"
#include "runtime/driver/nccl.hpp"

namespace tileweft::harness {
namespace {

namespace driver = detail::driver;

// From the libraries' headers.
constexpr int nccl_bf16 = 9;
constexpr int nccl_sum = 0;
constexpr int cuda_bf16 = 14;
constexpr int cublas_sums_in_f32 = 68;
constexpr int cublas_default_algorithm = -1;

void* find_in_cublas(const char* name) {
  static void* const library = [] {
    void* const newer = ::dlopen("libcublas.so.13", RTLD_NOW | RTLD_LOCAL);
    return newer != nullptr ? newer : ::dlopen("libcublas.so.12", RTLD_NOW | RTLD_LOCAL);
  }();
  void* const function = library == nullptr ? nullptr : ::dlsym(library, name);
  if (function == nullptr)
    detail::fail(ErrorKind::unsupported, "cuBLAS was not found; LD_LIBRARY_PATH may name its folder");
  return function;
}

/// Calls a function of cuBLAS or NCCL, by its name. The arguments must have the sizes of its parameters.
template <class... Values>
void call_rival(const char* name, Values... values) {
  void* const function = std::string_view(name).starts_with("nccl") ? driver::find_in_nccl(name) : find_in_cublas(name);
  if (const int status = reinterpret_cast<int (*)(Values...)>(function)(values...); status != 0)
    detail::fail(ErrorKind::driver, "{} failed with status {}", name, status);
}

std::size_t elements_of(const Tensor& matrix) { return matrix.sizes[0] * matrix.sizes[1]; }

}  // namespace

int cublas_version() {
  int version = 0;
  for (const int part : {0, 1, 2}) {
    int number = 0;
    call_rival("cublasGetProperty", part, &number);
    version = 100 * version + number;
  }
  return version;
}

Rivals::Rivals(const World& world) : gpu_(world.device().index), stream_(world.stream()) {
  const detail::comm::WorldState& state = detail::comm::WorldState::of(world);
  const driver::OnGpu on(gpu_);
  const AllGatherBytes meet = [&](auto own, auto all) { meet_on_host(state, own, all); };
  const detail::comm::Rounds rounds{world.size(), meet};
  const std::vector ids = rounds.take([&] {
    if (state.shares_gpu && !state.nccl) detail::fail(ErrorKind::unsupported, "NCCL does not let ranks share a GPU");
    void* handle = nullptr;
    call_rival("cublasCreate_v2", &handle);
    cublas_ = {handle, driver::releasing_on(gpu_, [](void* made) { call_rival("cublasDestroy_v2", made); })};
    constexpr std::size_t workspace_bytes = 32U << 20U;
    workspace_ = detail::allocate(world.device(), workspace_bytes);
    call_rival("cublasSetStream_v2", handle, stream_);
    call_rival("cublasSetWorkspace_v2", handle, workspace_.get(), workspace_bytes);
    static_cast<void>(driver::nccl_version());
    return world.rank() == 0 ? driver::make_nccl_id() : driver::NcclId{};
  });
  rounds.take([&] {
    void* handle = nullptr;
    call_rival("ncclCommInitRank", &handle, world.size(), ids.front(), world.rank());
    communicator_ = {handle, driver::releasing_on(gpu_, [](void* made) { call_rival("ncclCommAbort", made); })};
    return true;
  });
}

void Rivals::gemm(const Tensor& a, const Tensor& b, const Tensor& d) const {
  const driver::OnGpu on(gpu_);
  const auto m = static_cast<int>(a.sizes[0]);
  const auto n = static_cast<int>(b.sizes[0]);
  const auto k = static_cast<int>(a.sizes[1]);
  const float one = 1;
  const float zero = 0;
  // cuBLAS is column-major, so it computes d^T = b * a^T, and transposes (1) its first operand.
  call_rival("cublasGemmEx", cublas_.get(), 1, 0, n, m, k, &one, b.data, cuda_bf16, k, a.data, cuda_bf16, k, &zero,
             d.data, cuda_bf16, n, cublas_sums_in_f32, cublas_default_algorithm);
}

void Rivals::all_reduce(const Tensor& term, const Tensor& sum) const {
  const driver::OnGpu on(gpu_);
  call_rival("ncclAllReduce", term.data, sum.data, elements_of(sum), nccl_bf16, nccl_sum, communicator_.get(), stream_);
}

void Rivals::all_gather(const Tensor& shard, const Tensor& whole) const {
  const driver::OnGpu on(gpu_);
  call_rival("ncclAllGather", shard.data, whole.data, elements_of(shard), nccl_bf16, communicator_.get(), stream_);
}

void Rivals::reduce_scatter(const Tensor& whole, const Tensor& shard) const {
  const driver::OnGpu on(gpu_);
  call_rival("ncclReduceScatter", whole.data, shard.data, elements_of(shard), nccl_bf16, nccl_sum, communicator_.get(),
             stream_);
}

}  // namespace tileweft::harness
