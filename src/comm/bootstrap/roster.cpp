#include "comm/bootstrap/roster.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string_view>

#include "comm/bootstrap/environment.hpp"
#include "comm/bootstrap/token.hpp"
#include "comm/signature.hpp"
#include "kernels/scheduler/tiling.hpp"
#include "runtime/counters.hpp"
#include "runtime/device.hpp"
#include "runtime/fail.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::comm {
namespace {

/// A positive number, or nothing if the variable is unset or empty.
std::optional<double> positive_setting(const char* name) {
  const std::string setting = from_this_process(name);
  const std::string_view text = setting;
  if (text.empty()) return std::nullopt;
  double value = 0;
  const auto [end, status] = std::from_chars(text.begin(), text.end(), value);
  if (status == std::errc() && end == text.end() && value > 0) return value;
  fail(ErrorKind::invalid_argument, "World: {} is '{}', but must be a positive number", name, text);
}

/// Identifies a machine. Ranks that share memory find each other by sockets, so they need one network namespace. Ranks
/// with different values of NCCL_HOSTID are on different machines, as they are for NCCL.
std::uint64_t machine_number() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return signature_of(boot + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string() +
                      from_this_process("NCCL_HOSTID"));
}

std::optional<Transport> transport_of(const WorldOptions& options) {
  if (options.transport > Transport::nccl)
    fail(ErrorKind::invalid_argument, "World: the transport is {}, which is unknown",
         static_cast<int>(options.transport.value_or(Transport{})));
  const std::string setting = from_this_process("TILEWEFT_TRANSPORT");
  if (options.transport || setting.empty()) return options.transport;
  if (setting == "memory" || setting == "nccl") return setting == "nccl" ? Transport::nccl : Transport::memory;
  fail(ErrorKind::invalid_argument, "World: TILEWEFT_TRANSPORT is '{}', but must be memory or nccl", setting);
}

/// Identifies a process. Its ID may repeat in another container, and a forked child has its parent's random number.
std::uint64_t process_number() {
  static const std::uint64_t random = random_number();
  return random + ::getpid();
}

void check_agreement(const Member& first, const Member& member, int place) {
  constexpr ErrorKind invalid = ErrorKind::invalid_argument;
  if (member.rank != place) fail(invalid, "World: rank {} was gathered in the place of rank {}", member.rank, place);
  if (member.transport != first.transport)
    fail(invalid, "World: rank {} asks for another transport than rank 0", place);
  if (member.sm_limit != first.sm_limit)
    fail(invalid, "World: sm_limit is {} on rank {}, but {} on rank 0", member.sm_limit, place, first.sm_limit);
  if (member.link != first.link) fail(invalid, "World: rank {} asks for another link than rank 0", place);
  if (member.device.kind != first.device.kind) {
    fail(invalid, "World: rank {} is on {} and rank 0 on {}, but a world is all CPU or all GPU", place,
         name_of(member.device), name_of(first.device));
  }
  if (member.heap_bytes != first.heap_bytes) {
    fail(invalid, "World: heap_bytes is {} on rank {}, but {} on rank 0", member.heap_bytes, place, first.heap_bytes);
  }
  if (member.timeout_seconds != first.timeout_seconds) {
    fail(invalid, "World: the timeout is {} s on rank {}, but {} s on rank 0", member.timeout_seconds, place,
         first.timeout_seconds);
  }
}

/// Ranks that share a GPU wait for each other, so their kernels must all be able to run at once.
int share_of_gpu(const Member& member, int sharers, int threads) {
  if (sharers * wide_tiling.cluster_blocks() > member.processors) {
    fail(ErrorKind::unsupported, "World: {} ranks share {}, but its {} SMs allow at most {}", sharers,
         name_of(member.device), member.processors, member.processors / wide_tiling.cluster_blocks());
  }
  if (threads > member.hardware_queues) {
    fail(ErrorKind::unsupported,
         "World: {} ranks share {}, which runs only {} streams side by side (CUDA_DEVICE_MAX_CONNECTIONS, at most 32)",
         threads, name_of(member.device), member.hardware_queues);
  }
  return std::min(member.processors / sharers, max_workers);
}

}  // namespace

Member introduce(int rank, Device device, const WorldOptions& options) {
  require_usable("World", device, Tier::sm80);
  if (options.sm_limit < 0)
    fail(ErrorKind::invalid_argument, "World: sm_limit is {}, but must be positive, or 0 for no limit",
         options.sm_limit);
  if (options.link > Link::host)
    fail(ErrorKind::invalid_argument, "World: the link is {}, which is unknown", static_cast<int>(options.link));
  // The first counters are allocated now. Later, that could wait for a kernel which is waiting for this rank.
  if (device.is_cuda()) counters_of({.device = device});
  const double queues = positive_setting("CUDA_DEVICE_MAX_CONNECTIONS").value_or(8);
  const driver::Host here{machine_number(), process_number()};
  return {.rank = rank,
          .device = device,
          .gpu = device.is_cuda() ? driver::gpu_name(device.index) : driver::GpuName{},
          .processors = processor_count(device),
          .hardware_queues = static_cast<int>(std::min(queues, 32.0)),
          .heap_bytes = options.heap_bytes,
          .timeout_seconds = timeout_seconds(options),
          .sm_limit = options.sm_limit,
          .link = options.link,
          .transport = transport_of(options),
          .host = device.is_cuda() ? driver::host_of(device.index, here) : here,
          .token = random_number()};
}

double timeout_seconds(const WorldOptions& options) {
  const double seconds =
      options.timeout ? options.timeout->count() : positive_setting("TILEWEFT_TIMEOUT").value_or(600);
  constexpr double never = 1e9;  // Still fits a count of nanoseconds.
  if (seconds > 0) return std::min(seconds, never);
  fail(ErrorKind::invalid_argument, "World: the timeout is {} s, but must be positive", seconds);
}

bool share_process(const Member& first, const Member& second) { return first.host.process == second.host.process; }

int ranks_beside(std::span<const Member> members, const Member& member, bool in_its_process) {
  return static_cast<int>(std::ranges::count_if(members, [&](const Member& other) {
    return other.gpu == member.gpu && (!in_its_process || share_process(other, member));
  }));
}

int check_roster(std::span<const Member> members) {
  int share = members.front().sm_limit > 0 ? members.front().sm_limit : std::numeric_limits<int>::max();
  for (int place = 0; const Member& member : members) {
    check_agreement(members.front(), member, place++);
    const int sharers = ranks_beside(members, member);
    share = std::min(share, member.device.is_cuda() ? share_of_gpu(member, sharers, ranks_beside(members, member, true))
                                                    : std::max(member.processors / sharers, 1));
  }
  return share;
}

}  // namespace tileweft::detail::comm
