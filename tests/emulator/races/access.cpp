#include "tests/emulator/races/access.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <limits>
#include <memory>
#include <utility>

namespace tileweft::emulator {
namespace {

constexpr Time for_ever = std::numeric_limits<Time>::max();
/// Accesses up to this time count as ordered before all others.
Time forgotten_until = 0;

/// Asks addr2line. Of the functions that were inlined at `code`, it names the innermost that is not a library's.
std::string line_of(const void* code) {
  Dl_info symbol{};
  link_map* program = nullptr;
  ::dladdr1(code, &symbol, reinterpret_cast<void**>(&program), RTLD_DL_LINKMAP);
  const std::uintptr_t address = std::bit_cast<std::uintptr_t>(code) - program->l_addr - 1;
  const std::string command = fmt::format("addr2line -i -e /proc/{}/exe {:#x}", ::getpid(), address);
  // NOLINTNEXTLINE(bugprone-command-processor): the command holds only numbers of our own.
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> lines(::popen(command.c_str(), "r"), ::pclose);
  std::string found = fmt::format("{:#x}", address);
  for (std::array<char, 1024> line{}; lines && std::fgets(line.data(), line.size(), lines.get()) != nullptr;) {
    found = line.data();
    found.resize(std::min(found.find(" ("), found.find('\n')));
    if (found.find("/include/c++/") == std::string::npos) break;
  }
  return found;
}

std::string text_of(const Access& access) {
  const Site* const site = std::get_if<Site>(&access.place);
  const std::array scopes{"block", "gpu", "system"};
  return fmt::format("{}{} by {}, at {}", access.way == Way::write ? "write" : "read",
                     access.scope ? fmt::format(" at {} scope", scopes.at(static_cast<int>(*access.scope))) : "",
                     access.actor.text(),
                     site != nullptr ? fmt::format("{}:{}", site->file_name(), site->line())
                                     : line_of(std::get<const void*>(access.place)));
}

}  // namespace

Actor domain_of(Actor actor, Scope scope) {
  if (scope == Scope::system) return {};
  return scope == Scope::gpu ? actor.own_stream() : actor.own_block();
}

bool is_ordered(const Access& earlier, const Access& later, const View& view, Space space) {
  const bool needs_fence = earlier.proxy == Proxy::generic && later.proxy == Proxy::async;
  return view.knows(earlier.actor, earlier.time, space, needs_fence) || earlier.time <= forgotten_until;
}

bool are_morally_strong(const Access& first, const Access& second) {
  if (!first.scope || !second.scope) return false;
  const Scope narrower = std::min(*first.scope, *second.scope);
  return domain_of(first.actor, narrower) == domain_of(second.actor, narrower);
}

void report_race(const Access& earlier, const Access& later, const View& view, Space space, std::size_t offset) {
  const bool lacks_fence = view.knows(earlier.actor, earlier.time, space, false);
  report_fault(fmt::format("race on byte {} of {}: {}\n  a {}\n  an earlier {}", offset,
                           space == Space::shared ? "shared memory" : "an allocation in global memory",
                           lacks_fence ? "no proxy fence lies between" : "nothing orders", text_of(later),
                           text_of(earlier)));
}

void suspend_race_reports() { forgotten_until = for_ever; }

void resume_race_reports() {
  if (forgotten_until == for_ever) forgotten_until = tick();
}

}  // namespace tileweft::emulator
