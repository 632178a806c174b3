#include <array>

#include "kernels/describe.hpp"
#include "tileweft/device.hpp"
#include "tools/harness/comm/remote_step.hpp"

namespace tileweft::harness {
namespace {

namespace ptx = detail::ptx;
using Kind = RemoteStep::Kind;
using device::Order;

struct RemoteKernel {
  using Params = RemoteParams;
  struct Shared {};
  static constexpr int threads = RemoteStep::threads;
  static constexpr int blocks_per_sm = remote_blocks_per_sm;
};

struct Access : RemoteKernel {
  static constexpr int depth = 8;
  static constexpr int chunk = depth * threads;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const auto& [world, step] = params;
    std::uint32_t right = 0;
    for (int number = 0; number < step.peers; ++number) {
      const int peer = (step.first_peer + number) % world.size;
      for (std::int64_t first = std::int64_t{ptx::block_index()} * chunk; first < step.pairs;
           first += std::int64_t{ptx::block_count()} * chunk)
        right += access(params, peer, number * step.pairs + first,
                        static_cast<int>(std::min<std::int64_t>(step.pairs - first, chunk)));
    }
    if (step.kind != Kind::load) return;
    for (int mask = 1; mask < detail::warp_size; mask *= 2) right += ptx::exchange(right, mask);
    if (ptx::lane_index() == 0)
      step.counts[(ptx::block_index() * threads + ptx::thread_index()) / detail::warp_size] = right;
  }

  TILEWEFT_DEVICE static std::uint32_t access(const Params& params, int peer, std::int64_t first, int count) {
    const auto& [world, step] = params;
    WordPair* const at = step.symmetric + first;
    switch (step.kind) {
      case Kind::load:
        return count_right(params, peer, first, count);
      case Kind::get:
        device::block::get(world, step.local + first, at, count, peer);
        break;
      case Kind::put:
        device::block::put(world, at, step.local + first, count, peer);
        break;
      case Kind::add:
        add(world, step.addend, at, count, peer);
        break;
      case Kind::store:
        for (int i = ptx::thread_index(); i < count; i += threads)
          device::store(world, at + i, step.values.at(peer, first + i), peer);
        break;
      case Kind::exchange:
        for (int i = ptx::thread_index(); i < count; i += threads) {
          const WordPair value = step.values.at(peer, first + i);
          step.local[first + i] = {device::atomic_exchange<Order::relaxed>(world, &at[i].first, value.first, peer),
                                   device::atomic_exchange<Order::relaxed>(world, &at[i].second, value.second, peer)};
        }
    }
    return 0;
  }

  TILEWEFT_DEVICE static std::uint32_t count_right(const Params& params, int peer, std::int64_t first, int count) {
    const auto& [world, step] = params;
    std::array<WordPair, depth> loaded{};
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (const int own = ptx::thread_index() + i * threads; own < count)
        loaded[i] = device::load(world, step.symmetric + first + own, peer);
    }
    std::uint32_t right = 0;
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      const int own = ptx::thread_index() + i * threads;
      if (own < count && loaded[i] == step.values.at(peer, first + own)) ++right;
    }
    return right;
  }

  TILEWEFT_DEVICE static void add(const DeviceHandle& world, Addend addend, WordPair* at, int count, int peer) {
    const auto add_to_all = [&]<class T>(T one) {
      for (int i = ptx::thread_index(); i < count * static_cast<int>(sizeof(WordPair) / sizeof(T)); i += threads)
        device::atomic_add<Order::relaxed>(world, reinterpret_cast<T*>(at) + i, one, peer);
    };
    switch (addend) {
      case Addend::f16:
        return add_to_all(device::F16{0x3C00});
      case Addend::bf16:
        return add_to_all(device::BF16{0x3F80});
      case Addend::f32:
        return add_to_all(1.0F);
      case Addend::i32:
        return add_to_all(std::int32_t{1});
      case Addend::i64:
        return add_to_all(std::int64_t{1});
    }
  }
};

/// Each block passes its part to the same block of the next rank. One channel says that a buffer is full, and the other
/// that it has been emptied, so the kernel can run again at once.
struct Message : RemoteKernel {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const DeviceHandle& world = params.world;
    const RemoteStep& step = params.step;
    const std::int64_t first = step.pairs * ptx::block_index() / ptx::block_count();
    const std::int64_t count = step.pairs * (ptx::block_index() + 1) / ptx::block_count() - first;
    const int next = (world.rank + 1) % world.size;
    const int previous = (world.rank + world.size - 1) % world.size;
    Signal* const full = step.channels + std::int64_t{2} * ptx::block_index() * world.size;
    const auto hand_over = [&](Signal* channel, int to, int from) {
      ptx::sync_block();
      if (ptx::thread_index() == 0) device::signal(world, channel, to);
      return ptx::all_in_block(ptx::thread_index() != 0 || device::wait(world, channel, from));
    };

    const bool pushes = step.kind == Kind::store || step.kind == Kind::put;
    const bool by_thread = step.kind == Kind::store || step.kind == Kind::load;
    WordPair* const buffer = step.symmetric + first;
    const int holder = pushes ? next : world.rank;
    if (by_thread) {
      for (std::int64_t i = ptx::thread_index(); i < count; i += threads)
        device::store(world, buffer + i, step.local[first + i], holder);
    } else {
      device::block::put(world, buffer, step.local + first, count, holder);
    }
    if (!hand_over(full, next, previous)) return;
    const int source = pushes ? world.rank : previous;
    if (by_thread) {
      for (std::int64_t i = ptx::thread_index(); i < count; i += threads)
        step.received[first + i] = device::load(world, buffer + i, source);
    } else {
      device::block::get(world, step.received + first, buffer, count, source);
    }
    hand_over(full + world.size, previous, next);
  }
};

const detail::KernelTable table{detail::describe<Access>("remote_access"), detail::describe<Message>("remote_message")};

}  // namespace
}  // namespace tileweft::harness
