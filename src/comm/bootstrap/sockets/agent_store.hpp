#pragma once

#include <optional>
#include <string>

namespace tileweft::detail::comm {

/// A random name that all ranks get from the key-value store that torchrun keeps at `address`, or nothing if no store
/// answers there. The store ends with its job, so no earlier job had that name, even with the same command line.
std::optional<std::string> name_from_agent_store(const std::string& address);

}  // namespace tileweft::detail::comm
