#pragma once

#include <optional>
#include <variant>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/races/clock.hpp"
#include "tileweft/detail/change.hpp"

// When two accesses race, by chapter 8 of the PTX ISA. They do if they overlap and one writes, unless
//
// - the earlier happens before the later. If only the later is in the async proxy, a proxy fence must lie on that path.
// - or they are *morally strong*: atomic, on the same bytes, and each with a scope that includes the other's thread.
//
// Here the scope `gpu` covers one stream, so that ranks which share a GPU need `system` scope as they would on two.

namespace tileweft::emulator {

using detail::Scope;

/// An instruction's line, or the address of the code of an ordinary access.
using Place = std::variant<Site, const void*>;

enum class Way : std::uint8_t { read, write };
/// TMA and `wgmma` use the async proxy. All else, `cp.async` included, uses the generic one.
enum class Proxy : std::uint8_t { generic, async };

struct Access {
  Actor actor;
  Place place;
  Way way;
  Proxy proxy = Proxy::generic;
  std::optional<Scope> scope = std::nullopt;  ///< That of an atomic.
  Time time = now();
};

/// Names the threads that share a scope with `actor`.
Actor domain_of(Actor actor, Scope scope);

/// Whether `earlier` happens before `later`, whose issuer has this view.
bool is_ordered(const Access& earlier, const Access& later, const View& view, Space space);
/// For two accesses to the same bytes.
bool are_morally_strong(const Access& first, const Access& second);

/// Names both accesses and their source lines, and aborts.
[[noreturn]] void report_race(const Access& earlier, const Access& later, const View& view, Space space,
                              std::size_t offset);

/// See `ptx::expect_races`.
void suspend_race_reports();
/// Resumes, and forgets the accesses so far. It does nothing unless reports are suspended.
void resume_race_reports();

}  // namespace tileweft::emulator
