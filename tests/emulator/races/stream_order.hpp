#pragma once

#include <span>

#include "tests/emulator/machine.hpp"

namespace tileweft::emulator {

/// What happens before each piece of a stream's work.
///
/// The host's threads count as one: work follows all that any of them had waited for when it was enqueued.
class StreamOrder {
 public:
  explicit StreamOrder(int number) : actor_(Actor::of_stream(number)) {}

  /// All the work that has ended, and all that it knew.
  [[nodiscard]] const Clock& ended() const { return ended_; }
  /// The next work was enqueued when the host knew this.
  void follow(const Clock& host);

  void begin(Grid& grid);
  void end(const Grid& grid);
  /// An access by a copy, a fill or a transfer.
  void touch(std::span<const std::byte> bytes, Way way, const Site& site);

 private:
  void advance(const Clock& learnt);

  Actor actor_;
  int launches_ = 0;
  Clock ended_;
  Clock ended_early_;  ///< The part of it that has ended before a kernel can start under PDL.
};

}  // namespace tileweft::emulator
