#pragma once

#include <string_view>

namespace tileweft::detail::comm {

/// The version, and a hash of the sources that ranks must have in common, such as "0.1.0+1f3a9c2e07b4".
/// cmake/build_name.cmake writes its definition.
std::string_view name_of_build();

}  // namespace tileweft::detail::comm
