#include "tools/cli/report.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "runtime/fail.hpp"

namespace tileweft::cli {

void Report::add(std::string_view label, std::string_view text, const Json& facts) {
  text_ += fmt::format("{:<11}{}\n", label, text);
  json_.update(facts);
}

void Report::print(bool as_json) const {
  const std::string text = as_json ? json_.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n" : text_;
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    detail::fail(ErrorKind::file, "cannot write to standard output");
  }
}

void Progress::show(std::string_view text) {
  if (!is_wanted_ || ::isatty(STDERR_FILENO) == 0 || (text.empty() && !shown_)) return;
  std::fprintf(stderr, "\r\033[K%.*s", static_cast<int>(text.size()), text.data());
  shown_ = !text.empty();
}

}  // namespace tileweft::cli
