#pragma once

#include <functional>
#include <optional>
#include <string>

#include "tileweft/world.hpp"

namespace tileweft::detail {

/// A variable's value, or "" if it is unset.
using Environment = std::function<std::string(const std::string& name)>;

std::string from_this_process(const std::string& name);

/// Throws if the variables make no sense.
std::optional<Launcher> find_launcher(const Environment& environment);

}  // namespace tileweft::detail
