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
  std::string
      store;  ///< The HOST:PORT of torchrun's store, if it keeps one. Then `job` is unique only while that lasts.
};

/// Throws if the variables make no sense.
std::optional<Placement> find_launcher(const Environment& environment);

}  // namespace tileweft::detail::comm
