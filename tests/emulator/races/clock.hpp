#pragma once

#include <boost/smart_ptr/local_shared_ptr.hpp>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

// Vector clocks, which say what happens before a point in a thread by the PTX memory model.
//
// Only one thread runs at a time, so one counter stamps every access. A clock maps each *actor* (whatever makes
// accesses) to the time up to which its accesses are known. Clocks stay short, because a warp's entry stands for its
// lanes, and a stream's entry for all of its earlier work.

namespace tileweft::emulator {

using Time = std::uint32_t;

Time now();
/// Returns `now()`, and gives all later accesses a later time.
Time tick();

enum class Space : std::uint8_t { shared, global };

/// A stream, a warp, a thread, or a unit that works in the background. An actor sorts before those that it stands for.
class Actor {
 public:
  enum class Unit : std::uint8_t {
    wgmma = 1,     ///< A warp's.
    store_reads,   ///< The reads of a thread's TMA stores, which complete before their writes.
    store_writes,  ///< Their writes.
    copies,        ///< The copies that complete on one mbarrier.
  };

  Actor() = default;
  static Actor of_stream(int number) { return Actor(std::uint64_t{1} * number << stream_bit); }
  /// Of a stream. A block makes no accesses itself, but names a scope.
  [[nodiscard]] Actor block(int launch, int index) const {
    return Actor(key_ | std::uint64_t{1} * (launch % 4095 + 1) << launch_bit | std::uint64_t{1} * index << block_bit);
  }
  /// Of a block.
  [[nodiscard]] Actor thread(int index) const { return Actor(key_ + (index / 32 + 1) * 64 + index % 32 + 1); }
  [[nodiscard]] Actor unit(Unit unit, int index) const { return Actor(key_ + (static_cast<int>(unit) << 15) + index); }

  [[nodiscard]] Actor own_stream() const { return above(stream_bit); }
  [[nodiscard]] Actor own_block() const { return above(block_bit); }
  /// A thread's warp. Any other actor returns itself.
  [[nodiscard]] Actor own_warp() const { return member() >> 15U == 0 ? above(6) : *this; }

  [[nodiscard]] int stream_number() const { return static_cast<int>(key_ >> stream_bit); }
  [[nodiscard]] std::uint64_t key() const { return key_; }
  [[nodiscard]] std::string text() const;
  auto operator<=>(const Actor& other) const = default;

 private:
  static constexpr unsigned block_bit = 18;
  static constexpr unsigned launch_bit = 42;
  static constexpr unsigned stream_bit = 54;

  explicit Actor(std::uint64_t key) : key_(key) {}
  [[nodiscard]] Actor above(unsigned bit) const { return Actor(key_ >> bit << bit); }
  [[nodiscard]] unsigned member() const { return key_ % (1U << block_bit); }

  std::uint64_t key_ = 0;
};

/// How far an actor's accesses to each state space are known, and how far a proxy fence has followed them.
class Progress {
 public:
  /// Its accesses up to `time`, in both spaces.
  static Progress until(Time time, bool is_fenced = false);

  [[nodiscard]] Time& done(Space space) { return times_[index(space, false)]; }
  [[nodiscard]] Time& fenced(Space space) { return times_[index(space, true)]; }
  [[nodiscard]] bool reaches(Time time, Space space, bool needs_fence) const {
    return times_[index(space, needs_fence)] >= time;
  }
  [[nodiscard]] Progress joined(const Progress& other) const;
  bool operator==(const Progress& other) const = default;

 private:
  static int index(Space space, bool is_fenced) { return static_cast<int>(space) + (is_fenced ? 2 : 0); }

  std::array<Time, 4> times_{};
};

/// It is immutable, so threads share one until they learn something new.
class Clock {
 public:
  struct Entry {
    Actor actor;
    Progress progress;

    bool operator==(const Entry& other) const = default;
  };

  Clock() = default;

  [[nodiscard]] Clock joined(const Clock& other) const;
  /// Joins entries, which may be in any order.
  [[nodiscard]] Clock with(std::vector<Entry> entries) const;
  /// After a proxy fence for `space`.
  [[nodiscard]] Clock fenced(Space space) const;
  /// What a release that orders only shared memory passes on.
  [[nodiscard]] Clock of_shared_memory() const;

  /// The actor's own entry.
  [[nodiscard]] Progress find(Actor actor) const;
  [[nodiscard]] bool knows(Actor actor, Time time, Space space, bool needs_fence) const;

  [[nodiscard]] bool empty() const { return !entries_; }
  /// Whether they are one object. Equal clocks need not be.
  bool operator==(const Clock& other) const { return entries_ == other.entries_; }

 private:
  using Entries = std::vector<Entry>;

  [[nodiscard]] const Entries& entries() const;
  [[nodiscard]] Clock replaced_by(const Entries& entries) const;
  [[nodiscard]] Clock merged(const Entries& others) const;
  template <class Make>
  [[nodiscard]] Clock remembered(const Clock& other, int operation, const Make& make) const;

  boost::local_shared_ptr<const Entries> entries_;
};

/// What one actor knows.
struct View {
  Actor actor;
  Clock clock = {};
  Progress own = {};  ///< Its own accesses that are not yet in `clock`.

  [[nodiscard]] bool knows(Actor other, Time time, Space space, bool needs_fence) const {
    return (other == actor && own.reaches(time, space, needs_fence)) || clock.knows(other, time, space, needs_fence);
  }
  void acquire(const Clock& other) { clock = clock.joined(other); }
  /// A copy that does not know the actor's later accesses, for an asynchronous operation that starts now.
  [[nodiscard]] View snapshot() const;
  /// All that a release passes on.
  [[nodiscard]] Clock published() const;
  void fence_proxies(Space space);
};

/// Collects the releases that arrive at a barrier.
class Arrivals {
 public:
  void add(const Clock& clock);
  void add(const Clock::Entry& entry) { entries_.push_back(entry); }
  void add(const View& view);
  /// All so far.
  const Clock& clock();

 private:
  Clock clock_;
  Clock last_;
  std::vector<Clock::Entry> entries_;
};

}  // namespace tileweft::emulator
