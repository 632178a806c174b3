#pragma once

#include <map>

#include "tests/emulator/races/access.hpp"

// How atomics synchronise. A release leaves its clock on the word, for each scope up to its own. An acquire takes the
// clocks that were left for the scopes which it shares with the releasing threads.

namespace tileweft::emulator {

/// A clock for each `Scope`.
using ScopedClocks = std::array<Clock, 3>;

/// What a thread's fences lend to its relaxed atomics.
class Fences {
 public:
  /// `fence.acq_rel`: acquires what earlier relaxed reads saw, and makes later relaxed writes release.
  void fence(View& view, Scope scope);

 private:
  friend class Releases;

  ScopedClocks observed_;
  ScopedClocks released_;
};

/// The releases whose sequence reaches the value of one word.
class Releases {
 public:
  void read(View& view, Fences& fences, Scope scope, bool acquires) const;
  /// A read-modify-write `continues` the sequence. So does a store by the thread that wrote last.
  void write(const View& view, const Fences& fences, Scope scope, bool releases, bool continues);

  /// Reports a race unless this store with release follows the previous one. Signals only rise, but a late store would
  /// put an old value back.
  void check_order(const Access& store, const View& view, std::size_t offset);

  [[nodiscard]] bool empty() const { return clocks_.empty(); }

 private:
  Actor writer_;  ///< Unless several threads have written since the last store.
  std::optional<Access> last_signal_;
  std::map<Actor, Clock> clocks_;  ///< By `domain_of`.
};

}  // namespace tileweft::emulator
