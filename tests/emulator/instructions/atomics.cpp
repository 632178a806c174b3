// Only writes let other threads run, so no signal can slip in between a poll and its `pause`.

#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/numbers.hpp"
#include "tests/emulator/machine.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/modify.hpp"
#include "tileweft/detail/ptx/reduce.hpp"

namespace tileweft::detail::ptx {
namespace {

/// What an atomic means to the race detector.
struct Semantics {
  enum class Kind : std::uint8_t { load, store, modify, reduce };

  Kind kind;
  Scope scope;
  bool acquires = false;
  bool releases = false;
};
using Kind = Semantics::Kind;

template <class Word>
void note_atomic(const Word& word, const Semantics& semantics, const Site& site) {
  const auto [kind, scope, acquires, releases] = semantics;
  emulator::Thread& thread = emulator::at(site);
  emulator::Allocation* const allocation = emulator::find_allocation(&word);
  const emulator::Way way = kind == Kind::load ? emulator::Way::read : emulator::Way::write;
  if (allocation == nullptr) return static_cast<void>(thread.touch(&word, sizeof word, way, site, scope));

  // Most words, such as those of packets, never carry a release.
  const auto found = allocation->releases.find(&word);
  emulator::Releases first;
  emulator::Releases& sequence = found == allocation->releases.end() ? first : found->second;
  if (kind == Kind::load || kind == Kind::modify) sequence.read(thread.view, thread.fences, scope, acquires);
  thread.touch(&word, sizeof word, way, site, scope);
  if (kind == Kind::store && releases) {
    sequence.check_order({thread.view.actor, site, way, emulator::Proxy::generic, scope}, thread.view,
                         allocation->offset_of(&word));
  }
  if (kind != Kind::load) sequence.write(thread.view, thread.fences, scope, releases, kind != Kind::store);
  if (!first.empty()) allocation->releases.emplace(&word, std::move(first));
}

/// The host shares some of these words.
std::uint64_t load_word(const std::uint64_t& word, bool acquires, const Site& site) {
  note_atomic(word, {Kind::load, Scope::system, acquires}, site);
  return std::atomic_ref(const_cast<std::uint64_t&>(word));
}

void store_word(std::uint64_t& word, std::uint64_t value, bool releases, const Site& site) {
  note_atomic(word, {Kind::store, Scope::system, false, releases}, site);
  std::atomic_ref(word).store(value);
  emulator::pollers().wake();
  emulator::yield();
}

int add_to(int& counter, int amount, const Semantics& semantics, const Site& site) {
  emulator::at(site);
  emulator::yield();
  note_atomic(counter, semantics, site);
  if (semantics.releases) emulator::pollers().wake();
  return std::exchange(counter, counter + amount);
}

template <class Bits>
Bits changed(Change kind, Bits old, Bits value, Bits expected) {
  using Signed = std::make_signed_t<Bits>;
  const auto flushed = [](float number) { return std::fpclassify(number) == FP_SUBNORMAL ? 0 * number : number; };
  const auto as_float = [&](Bits bits) { return flushed(std::bit_cast<float>(static_cast<std::uint32_t>(bits))); };
  switch (kind) {
    case Change::add:
      return old + value;
    case Change::add_f16:
      return to_f16(from_f16(old) + from_f16(value));
    case Change::add_bf16:
      return to_bf16(from_bf16(old) + from_bf16(value));
    case Change::add_f32:
      return std::bit_cast<std::uint32_t>(flushed(as_float(old) + as_float(value)));
    case Change::exchange:
      return value;
    case Change::compare_and_swap:
      return old == expected ? value : old;
    case Change::bit_and:
      return old & value;
    case Change::bit_or:
      return old | value;
    case Change::bit_xor:
      return old ^ value;
    case Change::min:
      return std::min(old, value);
    case Change::max:
      return std::max(old, value);
    case Change::signed_min:
      return std::min<Signed>(old, value);
    case Change::signed_max:
      return std::max<Signed>(old, value);
  }
  return old;
}

void add_words(Change kind, Vector& to, const Vector& terms, const Site& site) {
  emulator::at(site).check_access(&to, sizeof to, emulator::Way::write);
  note_atomic(to, {Kind::reduce, Scope::system}, site);
  for (int i = 0; i < 4; ++i) to.words.at(i) = changed(kind, to.words.at(i), terms.words.at(i), 0U);
}

}  // namespace

std::uint64_t load_relaxed(const std::uint64_t& word, Site site) { return load_word(word, false, site); }
std::uint64_t load_acquire(const std::uint64_t& word, Site site) { return load_word(word, true, site); }
void store_relaxed(std::uint64_t& word, std::uint64_t value, Site site) { store_word(word, value, false, site); }
void store_release(std::uint64_t& word, std::uint64_t value, Site site) { store_word(word, value, true, site); }

int increment_global(int& counter, Site site) {
  return add_to(counter, 1, {Kind::modify, Scope::gpu, true, true}, site);
}
int increment_relaxed(int& counter, Site site) { return add_to(counter, 1, {Kind::modify, Scope::gpu}, site); }

void add_to_counter(int& counter, int amount, Site site) {
  add_to(counter, amount, {Kind::reduce, Scope::gpu, false, true}, site);
}

int read_counter(const int& counter, Site site) {
  note_atomic(counter, {Kind::load, Scope::gpu, true}, site);
  return counter;
}

void fence(Scope scope, const Site& site) {
  emulator::Thread& thread = emulator::at(site);
  thread.fences.fence(thread.view, scope);
}

template <class Bits>
Bits modify(Change kind, Scope scope, Bits& word, Bits value, Bits expected, const Site& site) {
  emulator::at(site).check_access(&word, sizeof word, emulator::Way::write);
  const bool fails = kind == Change::compare_and_swap && word != expected;
  note_atomic(word, {fails ? Kind::load : Kind::modify, scope}, site);
  const Bits old = std::exchange(word, changed(kind, word, value, expected));
  if (old != word) {
    emulator::pollers().wake();
    emulator::yield();
  }
  return old;
}

template std::uint16_t modify(Change, Scope, std::uint16_t&, std::uint16_t, std::uint16_t, const Site&);
template std::uint32_t modify(Change, Scope, std::uint32_t&, std::uint32_t, std::uint32_t, const Site&);
template std::uint64_t modify(Change, Scope, std::uint64_t&, std::uint64_t, std::uint64_t, const Site&);

void add_floats(Vector& to, Vector terms, Site site) { add_words(Change::add_f32, to, terms, site); }
void add_integers(Vector& to, Vector terms, Site site) { add_words(Change::add, to, terms, site); }

}  // namespace tileweft::detail::ptx
