#pragma once

#include <fmt/format.h>

#include <source_location>
#include <string>

namespace tileweft::emulator {

/// Every instruction takes its caller's line as a defaulted last argument.
using Site = std::source_location;

/// Prints the fault, the running thread and the seed, and aborts.
[[noreturn]] void report_fault(const std::string& message);

template <class... Values>
void require(bool holds, fmt::format_string<Values...> message, Values&&... values) {
  if (!holds) report_fault(fmt::format(message, std::forward<Values>(values)...));
}

}  // namespace tileweft::emulator
