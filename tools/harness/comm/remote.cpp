#include "tools/harness/comm/remote.hpp"

#include <fmt/format.h>

#include <numeric>

#include "comm/heap/host_meeting.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/fail.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"
#include "tools/harness/comm/shared_verdict.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::harness {
namespace {

using Kind = RemoteStep::Kind;

/// A word whose elements are all `count`.
std::uint64_t word_of(Addend addend, int count) {
  const auto number = static_cast<float>(count);
  switch (addend) {
    case Addend::f16:
      return detail::to_f16(number) * std::uint64_t{0x0001000100010001};
    case Addend::bf16:
      return detail::to_bf16(number) * std::uint64_t{0x0001000100010001};
    case Addend::f32:
      return std::bit_cast<std::uint32_t>(number) * std::uint64_t{0x100000001};
    case Addend::i32:
      return count * std::uint64_t{0x100000001};
    case Addend::i64:
      break;
  }
  return count;
}

/// One rank's part. Each measurement starts from new values, and what it leaves is checked.
class Bench {
 public:
  Bench(World& world, const RemoteSpec& spec)
      : world_(world),
        spec_(spec),
        pairs_(detail::ceil_div<std::int64_t>(spec.bytes, sizeof(WordPair))),
        blocks_(remote_blocks_per_sm * world.sm_count()),
        symmetric_(world.allocate_bytes(pairs_ * sizeof(WordPair))),
        channels_(world.allocate_bytes(sizeof(Signal) * 2 * blocks_ * world.size())),
        local_(detail::allocate(world.device(),
                                pairs_ * sizeof(WordPair) * (spec.pattern == RemotePattern::message ? 2 : 1))),
        counts_(detail::allocate(world.device(), sizeof(std::uint32_t) * warps())) {}

  RemoteTable run() {
    meet();
    if (spec_.pattern == RemotePattern::message) {
      for (const auto& [label, kind] :
           {std::pair("load", Kind::load), {"store", Kind::store}, {"get", Kind::get}, {"put", Kind::put}})
        pass_message(label, kind);
    } else if (spec_.pattern == RemotePattern::all_load || spec_.pattern == RemotePattern::all_store) {
      const std::int64_t least = spec_.repeats.samples == 0 ? pairs_ : 1 << 16;
      int quarters = 0;
      while (pairs_ >> (2 * quarters + 2) >= least) ++quarters;
      for (; quarters >= 0; --quarters) access_all(pairs_ >> 2 * quarters);
    } else {
      for (int actor = 0; actor < world_.size(); ++actor) access_each(actor);
    }
    table_.verdict = share_verdict(world_, table_.verdict);
    return table_;
  }

 private:
  [[nodiscard]] int warps() const {
    return world_.device().is_cuda() ? blocks_ * RemoteStep::threads / detail::warp_size : 1;
  }
  [[nodiscard]] WordPair* local() const { return reinterpret_cast<WordPair*>(local_.get()); }

  [[nodiscard]] RemoteStep step(Kind kind, int peer, Progression values = {}) const {
    return {.kind = kind,
            .symmetric = symmetric_.data<WordPair>(),
            .local = local(),
            .pairs = pairs_,
            .first_peer = peer,
            .values = values,
            .addend = spec_.addend,
            .channels = channels_.data<Signal>(),
            .counts = reinterpret_cast<std::uint32_t*>(counts_.get())};
  }

  /// The same on every rank.
  Progression new_values() {
    ++draws_;
    return {random_bits(draws_, 0), random_bits(draws_, 1) | 1U, random_bits(draws_, 2) | 1U};
  }

  void meet() const {
    world_.synchronize();
    meet_hosts(world_);
  }

  /// Ordinary memory is this rank's own too, as far as a load or a store can tell.
  [[nodiscard]] RemoteStep on_own(Kind kind, WordPair* memory, const Progression& values, int rank_of_values) const {
    RemoteStep own = step(kind, world_.rank(), {values.at(rank_of_values, 0).first, values.step});
    own.symmetric = memory;
    return own;
  }

  /// Takes the counts of the last load.
  void judge(std::int64_t pairs, const std::string& what) {
    std::vector<std::uint32_t> counts(warps());
    world_.synchronize();
    detail::copy_and_wait(world_.device(), counts.data(), counts_.get(), counts.size() * sizeof counts[0],
                          world_.stream());
    const std::int64_t wrong = pairs - std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
    table_.verdict.add({pairs, pairs, std::abs(wrong), 1, fmt::format("{} has {} wrong pairs of words", what, wrong)});
  }

  void expect(const RemoteStep& load, const std::string& what) {
    enqueue(world_, load);
    judge(load.pairs * load.peers, what);
  }

  /// Runs it at least once.
  [[nodiscard]] std::vector<double> time(const RemoteStep& step, bool together) const {
    const auto once = [&](int /*copy*/) { enqueue(world_, step); };
    if (spec_.repeats.samples == 0) once(0);
    return median_seconds(
        {.device = world_.device(), .stream = world_.stream(), .enqueue = once, .world = together ? &world_ : nullptr},
        spec_.repeats);
  }

  void add_row_of_all(const std::string& label, std::int64_t pairs, std::vector<double> seconds) {
    if (seconds.empty()) return;
    seconds.back() /= world_.size();
    for (double& each : seconds) each = static_cast<double>(pairs * sizeof(WordPair)) / each;
    table_.rows.push_back({label, seconds});
  }

  void access_each(int actor) {
    RemoteTable::Row row{fmt::format("rank {}", actor), {}};
    for (int target = 0; target < world_.size(); ++target) {
      const double seconds = access_pair(actor == world_.rank(), target);
      row.bytes_per_second.push_back(static_cast<double>(pairs_ * sizeof(WordPair)) /
                                     gather_on_host(detail::comm::WorldState::of(world_), seconds)[actor]);
    }
    if (spec_.repeats.samples > 0) table_.rows.push_back(row);
  }

  double access_pair(bool acts, int target) {
    const bool adds = spec_.pattern == RemotePattern::atomic_add;
    const Progression before = adds ? Progression{} : new_values();
    const Progression after = adds ? Progression{word_of(spec_.addend, world_.size())} : new_values();
    Kind kind = adds ? Kind::add : Kind::exchange;
    if (!needs_atomics(spec_.pattern)) kind = spec_.pattern == RemotePattern::load ? Kind::get : Kind::put;
    const RemoteStep access = step(kind, target, after);

    if (world_.rank() == target) enqueue(world_, step(Kind::store, target, before));
    if (acts && kind == Kind::put) enqueue(world_, on_own(Kind::store, local(), after, target));
    meet();
    if (acts || adds) enqueue(world_, access);  // Only additions that collide show that they are atomic.
    meet();
    if (acts && (kind == Kind::get || kind == Kind::exchange))
      expect(on_own(Kind::load, local(), before, target), fmt::format("what came from rank {}", target));
    if (world_.rank() == target && kind != Kind::get) expect(step(Kind::load, target, after), "the target's memory");
    meet();
    const double seconds = acts && spec_.repeats.samples > 0 ? time(access, false).back() : 0;
    meet();
    return seconds;
  }

  /// Every rank has a part of each other's memory to itself.
  void access_all(std::int64_t most_pairs) {
    const bool loads = spec_.pattern == RemotePattern::all_load;
    RemoteStep access = step(loads ? Kind::load : Kind::store, world_.rank() + 1, new_values());
    access.peers = std::max(world_.size() - 1, 1);
    access.pairs = most_pairs / access.peers;
    RemoteStep own = step(loads ? Kind::store : Kind::load, world_.rank(), access.values);
    own.pairs = access.pairs * access.peers;

    if (loads) enqueue(world_, own);
    meet();
    add_row_of_all(detail::bytes_text(static_cast<double>(most_pairs * sizeof(WordPair))), own.pairs,
                   time(access, true));
    meet();
    loads ? judge(own.pairs, "what was loaded") : expect(own, "what was stored");
    meet();
  }

  void pass_message(const std::string& label, Kind kind) {
    RemoteStep message = step(kind, 0);
    message.is_message = true;
    message.received = local() + pairs_;
    add_row_of_all(label, pairs_, time(message, true));
    // Two more follow with no barrier, so that a stale or an early one would show.
    for (int round = 0; round < 2; ++round) {
      const Progression values = new_values();
      enqueue(world_, on_own(Kind::store, local(), values, world_.rank()));
      enqueue(world_, message);
      expect(on_own(Kind::load, message.received, values, (world_.rank() + world_.size() - 1) % world_.size()),
             "the message by " + label);
    }
    meet();
  }

  World& world_;
  RemoteSpec spec_;
  std::int64_t pairs_;
  int blocks_;
  Symmetric symmetric_;
  Symmetric channels_;
  detail::Memory local_;
  detail::Memory counts_;
  std::uint64_t draws_ = 0;
  RemoteTable table_;
};

}  // namespace

std::size_t RemoteSpec::heap_bytes(int ranks) const {
  return bytes + sizeof(Signal) * 2 * remote_blocks_per_sm * detail::max_workers * ranks + 4 * detail::memory_alignment;
}

RemoteTable run_remote(World& world, const RemoteSpec& spec) {
  if (needs_atomics(spec.pattern) && !world.device_handle().has_atomics)
    detail::fail(ErrorKind::unsupported,
                 "remote: this pattern needs native atomics, which the links between these ranks lack");
  return Bench(world, spec).run();
}

}  // namespace tileweft::harness
