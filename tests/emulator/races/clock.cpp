#include "tests/emulator/races/clock.hpp"

#include <boost/smart_ptr/make_local_shared.hpp>

#include <algorithm>
#include <bit>
#include <utility>

#include "tests/emulator/fault.hpp"

namespace tileweft::emulator {
namespace {

Time current_time = 1;

}  // namespace

Time now() { return current_time; }

Time tick() {
  require(current_time + 1 != 0, "the race detector has run out of time stamps; run fewer tests in one process");
  return current_time++;
}

std::string Actor::text() const {
  const int stream = stream_number();
  if (*this == own_stream()) return fmt::format("a copy or fill on stream {}", stream);
  constexpr std::array units{"thread", "wgmma of warp", "a TMA store of thread", "a TMA store of thread",
                             "an asynchronous copy on mbarrier"};
  const unsigned unit = member() >> 15U;
  const unsigned index = unit == 0 ? (member() / 64 - 1) * 32 + member() % 64 - 1 : member() % (1U << 15U);
  return fmt::format("{} {} in block {} on stream {}", units.at(unit), index,
                     key_ % (std::uint64_t{1} << launch_bit) >> block_bit, stream);
}

Progress Progress::until(Time time, bool is_fenced) {
  Progress progress;
  progress.times_ = {time, time, is_fenced ? time : 0, is_fenced ? time : 0};
  return progress;
}

Progress Progress::joined(const Progress& other) const {
  Progress both;
  for (std::size_t i = 0; i < times_.size(); ++i) both.times_[i] = std::max(times_[i], other.times_[i]);
  return both;
}

const Clock::Entries& Clock::entries() const {
  static const Entries none;
  return entries_ ? *entries_ : none;
}

Clock Clock::replaced_by(const Entries& entries) const {
  if (entries == this->entries()) return *this;
  Clock clock;
  clock.entries_ = boost::make_local_shared<const Entries>(entries);
  return clock;
}

/// Leaves out each entry that its warp's or its stream's entry stands for.
Clock Clock::merged(const Entries& others) const {
  static Entries result;
  result.clear();
  Entry stream;
  Entry warp;  // With its stream's progress.
  auto left = entries().begin();
  auto right = others.begin();
  const auto end = entries().end();
  while (left != end || right != others.end()) {
    Entry next = right == others.end() || (left != end && left->actor <= right->actor) ? *left++ : *right++;
    for (; right != others.end() && right->actor == next.actor; ++right)
      next.progress = next.progress.joined(right->progress);
    if (next.actor.own_stream() != stream.actor) stream = {next.actor.own_stream(), {}};
    if (next.actor.own_warp() != warp.actor) warp = {next.actor.own_warp(), stream.progress};
    const Progress both = warp.progress.joined(next.progress);
    if (both == warp.progress) continue;
    result.push_back(next);
    if (next.actor == stream.actor) stream.progress = both;
    if (next.actor == warp.actor) warp.progress = both;
  }
  return replaced_by(result);
}

/// The lanes of a warp make the same operation on the same clocks, and should go on sharing the result.
template <class Make>
Clock Clock::remembered(const Clock& other, int operation, const Make& make) const {
  struct Memo {
    Clock first;
    Clock second;
    int operation = -1;
    Clock result;
  };
  static auto& memos = *new std::array<Memo, 1024>;  // Never freed, like all that a kernel may use at exit.
  const std::uintptr_t key = std::bit_cast<std::uintptr_t>(entries_.get()) * 31 +
                             std::bit_cast<std::uintptr_t>(other.entries_.get()) + operation;
  Memo& memo = memos[key * 0x9E3779B97F4A7C15U >> 54U];
  if (memo.first != *this || memo.second != other || memo.operation != operation)
    memo = {*this, other, operation, make()};
  return memo.result;
}

Clock Clock::joined(const Clock& other) const {
  if (other.empty() || other == *this) return *this;
  if (empty()) return other;
  return remembered(other, 3, [&] { return merged(other.entries()); });
}

Clock Clock::with(std::vector<Entry> entries) const {
  std::ranges::sort(entries, {}, &Entry::actor);
  return merged(entries);
}

Clock Clock::fenced(Space space) const {
  return remembered({}, static_cast<int>(space), [&] {
    Entries changed = entries();
    for (Entry& entry : changed) entry.progress.fenced(space) = entry.progress.done(space);
    return replaced_by(changed);
  });
}

Clock Clock::of_shared_memory() const {
  return remembered({}, 2, [&] {
    Entries changed = entries();
    for (Entry& entry : changed) entry.progress.done(Space::global) = entry.progress.fenced(Space::global) = 0;
    return replaced_by(changed);
  });
}

Progress Clock::find(Actor actor) const {
  const auto found = std::ranges::lower_bound(entries(), actor, {}, &Entry::actor);
  return found != entries().end() && found->actor == actor ? found->progress : Progress{};
}

bool Clock::knows(Actor actor, Time time, Space space, bool needs_fence) const {
  const auto reaches = [&](Actor entry) { return find(entry).reaches(time, space, needs_fence); };
  return reaches(actor.own_warp()) || reaches(actor.own_stream()) || reaches(actor);
}

View View::snapshot() const {
  if (own.reaches(now(), Space::shared, false) || own.reaches(now(), Space::global, false)) tick();
  return *this;
}

Clock View::published() const { return own == Progress{} ? clock : clock.with({{actor, snapshot().own}}); }

void View::fence_proxies(Space space) {
  tick();
  own.fenced(space) = own.done(space);
  clock = clock.fenced(space);
}

void Arrivals::add(const Clock& clock) {
  if (clock == last_) return;
  last_ = clock;
  clock_ = clock_.joined(clock);
}

void Arrivals::add(const View& view) {
  add(view.clock);
  if (view.own != Progress{}) add(Clock::Entry{view.actor, view.snapshot().own});
}

const Clock& Arrivals::clock() {
  if (!entries_.empty()) clock_ = clock_.with(std::exchange(entries_, {}));
  return clock_;
}

}  // namespace tileweft::emulator
