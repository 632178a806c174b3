#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "tools/cli/commands.hpp"
#include "tools/cli/report.hpp"

namespace tileweft::cli {

/// The ranks of a command: threads of this process, or the processes of the job that it was launched in.
class Team {
 public:
  Team(const std::string& device_flag, const TeamFlags& flags);

  [[nodiscard]] int size() const { return static_cast<int>(devices_.size()); }
  [[nodiscard]] const std::vector<Device>& devices() const { return devices_; }
  [[nodiscard]] bool is_launched() const { return launcher_.has_value(); }
  /// Whether that rank is in this process. Rank 0's reports.
  [[nodiscard]] bool has(int rank) const { return !launcher_ || launcher_->rank == rank; }

  /// Whether it is known to be.
  [[nodiscard]] bool is_on_this_machine(int rank) const {
    return !launcher_ || launcher_->rank == rank || !launcher_->spans_machines;
  }

  /// Throws unless each rank can have a heap, and so much more on its device.
  void require_room(double heap_bytes, double other_bytes) const;
  /// Runs `body` for each rank of this process.
  void run(std::size_t heap_bytes, const std::function<void(World&)>& body) const;
  /// Adds the devices and the ranks.
  void describe_in(Report& report) const;

 private:
  std::optional<Launcher> launcher_;
  std::vector<Device> devices_;
  Link link_;
  mutable std::atomic<Transport> transport_ = Transport::memory;  ///< Of the last world.
};

}  // namespace tileweft::cli
