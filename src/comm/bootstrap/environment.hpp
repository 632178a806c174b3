#pragma once

#include <functional>
#include <optional>
#include <string>

#include "tileweft/world.hpp"

namespace tileweft::detail::comm {

/// A variable's value, or "" if it is unset.
using Environment = std::function<std::string(const std::string& name)>;

std::string from_this_process(const std::string& name);

/// Where a launcher has put this process.
struct Placement : Launcher {
  std::string store;  ///< The HOST:PORT of torchrun's store, if any. `job` is then unique only while the store lasts.
};

/// Returns nothing if no launcher started this process. Throws if the variables are invalid.
std::optional<Placement> find_launcher(const Environment& environment);

}  // namespace tileweft::detail::comm
