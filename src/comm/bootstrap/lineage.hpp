#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// This process's ancestors, read from /proc.

namespace tileweft::detail::comm {

struct Process {
  pid_t id;
  std::uint64_t start;  ///< In clock ticks since the machine started. Some sandboxes give 0 for every process.

  [[nodiscard]] double age_seconds() const;
};

/// This process, its parent, and so on.
std::vector<Process> lineage();

/// How a launcher started this rank.
struct Origin {
  Process launcher;
  Process child;  ///< This process, or the script that wraps it.
};

/// The launcher is the nearest ancestor that was not itself started with this value of the variable `name`. Returns
/// nothing if this process was not started with that value either.
std::optional<Origin> origin_of(const std::string& name, const std::string& value);

}  // namespace tileweft::detail::comm
