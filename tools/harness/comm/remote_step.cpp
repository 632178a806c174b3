#include "tools/harness/comm/remote_step.hpp"

#include <algorithm>
#include <atomic>
#include <span>

#include "comm/heap/host_meeting.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::harness {
namespace {

using detail::comm::WorldState;
using Kind = RemoteStep::Kind;

template <class T>
T* on_rank(const WorldState& world, T* symmetric, int rank) {
  return rank == world.rank
             ? symmetric
             : reinterpret_cast<T*>(world.handle().on_rank(reinterpret_cast<std::byte*>(symmetric), rank));
}

template <class T, class AddOne>
void add_to_all(std::span<WordPair> pairs, const AddOne& add_one) {
  for (T& element : std::span(reinterpret_cast<T*>(pairs.data()), pairs.size_bytes() / sizeof(T))) {
    const std::atomic_ref shared(element);
    for (T old = shared.load(std::memory_order_relaxed);
         !shared.compare_exchange_weak(old, add_one(old), std::memory_order_relaxed);)
      continue;
  }
}

void add_on_cpu(Addend addend, std::span<WordPair> pairs) {
  const auto plain = [](auto old) { return old + 1; };
  switch (addend) {
    case Addend::f16:
      return add_to_all<std::uint16_t>(pairs, [](auto old) { return detail::to_f16(detail::from_f16(old) + 1); });
    case Addend::bf16:
      return add_to_all<std::uint16_t>(pairs, [](auto old) { return detail::to_bf16(detail::from_bf16(old) + 1); });
    case Addend::f32:
      return add_to_all<float>(pairs, plain);
    case Addend::i32:
      return add_to_all<std::uint32_t>(pairs, plain);
    case Addend::i64:
      return add_to_all<std::uint64_t>(pairs, plain);
  }
}

std::uint32_t access_on_cpu(const RemoteStep& step, int peer, std::int64_t first, std::span<WordPair> remote) {
  std::uint32_t right = 0;
  switch (step.kind) {
    case Kind::get:
      std::ranges::copy(remote, step.local + first);
      break;
    case Kind::put:
      std::copy_n(step.local + first, remote.size(), remote.begin());
      break;
    case Kind::add:
      add_on_cpu(step.addend, remote);
      break;
    case Kind::store:
      for (WordPair& pair : remote) pair = step.values.at(peer, first++);
      break;
    case Kind::load:
      for (const WordPair& pair : remote) right += pair == step.values.at(peer, first++) ? 1 : 0;
      break;
    case Kind::exchange:
      for (WordPair& pair : remote) {
        const WordPair value = step.values.at(peer, first);
        step.local[first++] = {std::atomic_ref(pair.first).exchange(value.first),
                               std::atomic_ref(pair.second).exchange(value.second)};
      }
  }
  return right;
}

void message_on_cpu(const WorldState& world, const RemoteStep& step) {
  const int next = (world.rank + 1) % world.size;
  const int previous = (world.rank + world.size - 1) % world.size;
  const auto hand_over = [&](Signal* channel, int to, int from) {
    std::atomic_ref(on_rank(world, channel + world.rank, to)->arrived) = ++channel[to].sent;
    const std::uint64_t count = ++channel[from].taken;
    detail::comm::HostWaiter{world}.until(
        from, [&] { return detail::reached(std::atomic_ref(channel[from].arrived), count); });
    world.check();
  };
  const bool pushes = step.kind == Kind::store || step.kind == Kind::put;
  std::copy_n(step.local, step.pairs, on_rank(world, step.symmetric, pushes ? next : world.rank));
  hand_over(step.channels, next, previous);
  std::copy_n(on_rank(world, step.symmetric, pushes ? world.rank : previous), step.pairs, step.received);
  hand_over(step.channels + world.size, previous, next);
}

}  // namespace

void enqueue(const World& world, const RemoteStep& step) {
  const WorldState& state = WorldState::of(world);
  if (state.device.is_cuda()) {
    const detail::Queue queue{state.device, world.stream()};
    return queue.launch(step.is_message ? "remote_message" : "remote_access", {remote_blocks_per_sm * state.processors},
                        RemoteParams{world.device_handle(), step});
  }
  if (step.is_message) return message_on_cpu(state, step);
  std::uint32_t right = 0;
  for (int number = 0; number < step.peers; ++number) {
    const int peer = (step.first_peer + number) % state.size;
    const std::int64_t first = number * step.pairs;
    right += access_on_cpu(step, peer, first,
                           {on_rank(state, step.symmetric + first, peer), static_cast<std::size_t>(step.pairs)});
  }
  if (step.kind == Kind::load) *step.counts = right;
}

}  // namespace tileweft::harness
