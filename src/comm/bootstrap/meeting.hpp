#pragma once

#include <memory>
#include <string_view>

#include "comm/bootstrap/environment.hpp"
#include "comm/state.hpp"

// The rendezvous: how ranks without an all-gather callback find each other, and keep other jobs' ranks out.

namespace tileweft::detail::comm {

std::unique_ptr<WorldState> meet_by_name(std::string_view name, int rank, int size, Device device,
                                         const WorldOptions& options);

/// Throws if nothing distinguishes the job from others.
std::unique_ptr<WorldState> meet_as_launched(const Placement& placement, Device device, const WorldOptions& options);

}  // namespace tileweft::detail::comm
