#include "runtime/device.hpp"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "runtime/arithmetic.hpp"
#include "runtime/fail.hpp"
#include "runtime/text.hpp"
#include "runtime/tier_choice.hpp"

namespace tileweft::detail {
namespace {

/// The result of `Make(gpu)`, which runs once for each GPU.
template <auto Make>
const auto& cached(int gpu) {
  static std::mutex mutex;
  static std::map<int, decltype(Make(gpu))> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(gpu)) known.emplace(gpu, Make(gpu));
  return known.at(gpu);
}

bool cpu_is_supported() {
#ifdef __x86_64__
  return __builtin_cpu_supports("x86-64-v3");
#else
  return true;
#endif
}

int cpu_threads() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

GpuModel load_kernels(int gpu) {
  const driver::GpuInfo& info = cached<driver::gpu_info>(gpu);
  GpuModel model{.memory_bytes_per_second = info.memory_bytes_per_second,
                 .tier = TierRules::of_this_process().require("loading kernels", Device::cuda(gpu), info, Tier::sm70)};
  for (const auto& [name, kernel] : all_kernels()) {
    if (kernel.tiers.has(model.tier)) driver::load_kernel(gpu, kernel);
  }
  model.clusters = expected_clusters(info.sm_count);
  for (int size = 1; size <= max_cluster_blocks && !model.capabilities().has_clusters; ++size)
    model.clusters.at(size) = info.sm_count / size;
  return model;
}

template <class Layout>
TensorMap holding(const Layout& layout) {
  TensorMap map{};
  std::memcpy(map.opaque.data(), &layout, sizeof layout);
  return map;
}

/// This thread's last launch, if it was captured in a graph.
thread_local std::optional<driver::GraphNode> last_own_node;

}  // namespace

bool is_supported(const driver::GpuInfo& info) {
  return TierRules::of_this_process().choose(info.architecture).has_value();
}

void require_usable(std::string_view operation, Device device, Tier least) {
  if (!device.is_cuda()) {
    if (cpu_is_supported()) return;
    fail(ErrorKind::unsupported, "{}: the CPU back end needs x86-64-v3 (AVX2 and FMA), which this CPU lacks",
         operation);
  }
  const int count = driver::gpu_count();
  if (count == 0) {
    fail(ErrorKind::unsupported, "{}: cannot use {}: {}", operation, name_of(device), driver::why_no_gpu());
  }
  if (device.index < 0 || device.index >= count) {
    fail(ErrorKind::invalid_argument, "{}: there is no {}; the last GPU is cuda:{}", operation, name_of(device),
         count - 1);
  }
  static_cast<void>(
      TierRules::of_this_process().require(operation, device, cached<driver::gpu_info>(device.index), least));
}

std::array<int, max_cluster_blocks + 1> expected_clusters(int sm_count) {
  if (sm_count == 132) return {0, 132, 66, 39, 30, 22, 17, 15, 15};  // Measured on the H100 SXM and the H200.
  // Pairs always fit. A larger cluster may leave all but one of its blocks' places idle in each GPC.
  const int gpcs = std::min(ceil_div(sm_count, 16), 8);
  std::array<int, max_cluster_blocks + 1> clusters{0, sm_count, sm_count / 2};
  for (int size = 3; size <= max_cluster_blocks; ++size)
    clusters.at(size) = ceil_div(std::max(sm_count - gpcs * (size - 1), 0), size);
  return clusters;
}

const GpuModel& model_of(int gpu) { return cached<load_kernels>(gpu); }

int processor_count(Device device) { return device.is_cuda() ? model_of(device.index).sms() : cpu_threads(); }

TensorMap Queue::map(const TensorMapLayout& layout) const {
  return capabilities().has_tma ? driver::encode_tensor_map(device.index, layout) : holding(layout);
}

TensorMap Queue::map(const Im2colLayout& layout) const {
  return capabilities().has_tma ? driver::encode_im2col_map(device.index, layout) : holding(layout);
}

void Queue::launch(std::string_view name, const Grid& grid, const void* params, std::size_t params_bytes) const {
  const Kernel& kernel = find_kernel(name);
  if (kernel.params_bytes != params_bytes) {
    fail(ErrorKind::driver, "{} takes {} bytes of parameters, not {}", name, kernel.params_bytes, params_bytes);
  }
  start(kernel, grid, params);
}

void Queue::launch_foreign(const Kernel& kernel, const Grid& grid, const void* params) const {
  thread_local std::set<std::pair<const void*, int>> loaded;
  if (!loaded.contains({kernel.entry, device.index})) driver::load_kernel(device.index, kernel);
  loaded.emplace(kernel.entry, device.index);
  start(kernel, grid, params);
}

bool Queue::follows_foreign_work() const {
  const std::optional<driver::GraphNode> last = driver::last_captured(device.index, stream);
  return last && last != last_own_node;
}

void Queue::start(const Kernel& kernel, const Grid& grid, const void* params) const {
  const Capabilities gpu = capabilities();
  Grid own = grid;
  own.cluster_blocks = gpu.has_clusters ? grid.cluster_blocks : 0;
  own.dependent = grid.dependent && allows_dependents && gpu.has_pdl && !follows_foreign_work();
  driver::launch(device.index, kernel, own, params, stream);
  if (gpu.has_pdl) last_own_node = driver::last_captured(device.index, stream);
}

Queue make_queue(std::string_view operation, Device device, const Launch& launch, int available, Tier least) {
  if (device.is_cuda() && model_of(device.index).tier < least) require_usable(operation, device, least);
  if (launch.sm_limit < 0) {
    fail(ErrorKind::invalid_argument, "{}: sm_limit is {}, but must be positive, or 0 for no limit", operation,
         launch.sm_limit);
  }
  return {.device = device,
          .stream = launch.stream.value_or(nullptr),
          .processors = launch.sm_limit == 0 ? available : std::min(available, launch.sm_limit)};
}

}  // namespace tileweft::detail
