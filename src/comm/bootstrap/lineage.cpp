#include "comm/bootstrap/lineage.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <sstream>

namespace tileweft::detail::comm {
namespace {

bool was_started_with(const Process& process, const std::string& setting) {
  std::ifstream settings(fmt::format("/proc/{}/environ", process.id));
  for (std::string each; std::getline(settings, each, '\0');) {
    if (each == setting) return true;
  }
  return false;
}

}  // namespace

double Process::age_seconds() const {
  timespec now{};
  ::clock_gettime(CLOCK_BOOTTIME, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec) -
         static_cast<double>(start) / static_cast<double>(::sysconf(_SC_CLK_TCK));
}

std::vector<Process> lineage() {
  constexpr int parent_field = 4;
  constexpr int start_field = 22;
  std::vector<Process> processes;
  for (pid_t next = ::getpid(); next > 0;) {
    Process process{next, 0};
    std::string text;
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", next)), text, '\0');
    // The second field is the program's name, in brackets, and may hold anything.
    std::istringstream fields(text.substr(text.rfind(')') + 1));
    fields >> text >> next;
    for (int field = parent_field + 1; field < start_field; ++field) fields >> text;
    if (!(fields >> process.start)) break;
    processes.push_back(process);
  }
  return processes;
}

std::optional<Origin> origin_of(const std::string& name, const std::string& value) {
  const std::vector<Process> processes = lineage();
  const auto launcher = std::ranges::find_if_not(
      processes, [&](const Process& process) { return was_started_with(process, name + "=" + value); });
  if (value.empty() || launcher == processes.begin() || launcher == processes.end()) return std::nullopt;
  return Origin{*launcher, *std::prev(launcher)};
}

}  // namespace tileweft::detail::comm
