#include "tools/cli/comm/team.hpp"

#include <fmt/ranges.h>

#include "runtime/fail.hpp"
#include "tools/cli/devices.hpp"

namespace tileweft::cli {

Team::Team(const std::string& device_flag, const TeamFlags& flags)
    : launcher_(Launcher::from_environment()), link_(flags.link) {
  if (launcher_ && launcher_->size == 1) launcher_.reset();
  if (launcher_ && flags.ranks.value_or(launcher_->size) != launcher_->size)
    detail::fail(ErrorKind::invalid_argument, "--ranks is {}, but the launcher started {}", flags.ranks.value_or(0),
                 launcher_->size);
  devices_ = choose_devices(device_flag, launcher_ ? launcher_->size : flags.ranks);
  if (launcher_) devices_[launcher_->rank] = devices_[launcher_->local_rank];
}

void Team::require_room(double heap_bytes, double other_bytes) const {
  const Device device = devices_.front();
  const bool heap_is_apart = device.is_cuda() && link_ == Link::host;
  if (heap_is_apart) require_memory(Device::cpu(), heap_bytes * size());
  require_memory(device, ((heap_is_apart ? 0 : heap_bytes) + other_bytes) *
                             static_cast<double>(
                                 launcher_ && launcher_->spans_machines ? 1 : std::ranges::count(devices_, device)));
}

void Team::run(std::size_t heap_bytes, const std::function<void(World&)>& body) const {
  const WorldOptions options{.heap_bytes = heap_bytes, .link = link_};
  const auto noting_transport = [&](World& world) {
    transport_ = world.transport();
    body(world);
  };
  if (!launcher_) return run_ranks(devices_, noting_transport, options);
  World world = World::from_environment(devices_[launcher_->rank], options);
  noting_transport(world);
  world.close();
}

void Team::describe_in(Report& report) const {
  std::vector<std::string> names;
  for (const Device device : devices_) {
    if (names.empty() || device.index > devices_[names.size() - 1].index) names.push_back(describe(device));
  }
  report.add("device", fmt::to_string(fmt::join(names, ", ")), {{"devices", names}});
  const bool is_nccl = transport_ == Transport::nccl;
  report.add("ranks",
             fmt::format("{}, as {}{}{}", size(), launcher_ ? "processes" : "threads",
                         link_ == Link::host ? ", linked through host memory" : "", is_nccl ? ", joined by NCCL" : ""),
             {{"ranks", size()},
              {"processes", is_launched()},
              {"link", link_ == Link::host ? "host" : "direct"},
              {"transport", is_nccl ? "nccl" : "memory"}});
}

}  // namespace tileweft::cli
