#include "tools/cli/devices.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <limits>

#include "runtime/device.hpp"
#include "runtime/fail.hpp"
#include "runtime/text.hpp"

namespace tileweft::cli {
namespace {

namespace driver = detail::driver;

std::vector<Device> candidates(const std::string& flag) {
  if (flag == "cpu" || (flag == "auto" && driver::gpu_count() == 0)) return {Device::cpu()};
  if (flag == "auto" || flag == "cuda") {
    std::vector<Device> gpus;
    for (int gpu = 0; gpu < driver::gpu_count(); ++gpu) {
      if (detail::is_supported(driver::gpu_info(gpu))) gpus.push_back(Device::cuda(gpu));
    }
    return gpus.empty() ? std::vector{Device::cuda(0)} : gpus;  // Its refusal then gives the reason.
  }
  const std::string prefix = "cuda:";
  if (flag.starts_with(prefix)) {
    int index = 0;
    const char* last = flag.data() + flag.size();
    const auto [end, status] = std::from_chars(flag.data() + prefix.size(), last, index);
    if (status == std::errc() && end == last) return {Device::cuda(index)};
  }
  detail::fail(ErrorKind::invalid_argument, "--device is '{}', but must be auto, cpu, cuda or cuda:N", flag);
}

/// What the kernel reckons it can give without swapping, within this container's limit.
double host_bytes() {
  double bytes = std::numeric_limits<double>::infinity();
  std::ifstream memory("/proc/meminfo");
  for (std::string word; memory >> word;) {
    if (double kibibytes = 0; word == "MemAvailable:" && memory >> kibibytes) bytes = kibibytes * 1024;
  }
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace

std::vector<Device> choose_devices(const std::string& flag, std::optional<int> ranks) {
  const std::vector<Device> available = candidates(flag);
  try {
    detail::require_usable("--device " + flag, available.front());
  } catch (const Error& error) {
    detail::fail(error.kind(), "{}{}", error.what(), available.front().is_cuda() ? "; --device cpu runs anywhere" : "");
  }
  std::vector<Device> devices(ranks.value_or(std::max(static_cast<int>(available.size()), 2)));
  for (std::size_t rank = 0; rank < devices.size(); ++rank) devices[rank] = available[rank % available.size()];
  return devices;
}

std::string describe(Device device) {
  return fmt::format("{} ({})", detail::name_of(device),
                     device.is_cuda() ? driver::gpu_info(device.index).name
                                      : fmt::format("{} threads", detail::processor_count(device)));
}

void require_memory(Device device, double bytes) {
  const double capacity =
      device.is_cuda() ? static_cast<double>(driver::gpu_info(device.index).memory_bytes) : host_bytes();
  if (bytes <= capacity) return;
  detail::fail(ErrorKind::out_of_memory, "too little memory on {}: the problem needs {}, and there is {}",
               device.is_cuda() ? detail::name_of(device) : "the host", detail::bytes_text(bytes),
               detail::bytes_text(capacity));
}

}  // namespace tileweft::cli
