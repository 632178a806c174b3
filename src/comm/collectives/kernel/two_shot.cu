#include "comm/collectives/kernel/run_access.hpp"
#include "comm/signals.hpp"
#include "kernels/describe.hpp"
#include "tileweft/device/transfer.hpp"

namespace tileweft::detail::comm {
namespace {

/// A collective of any size in a bounded part of the heap: a reduce-scatter and then an all-gather, or only one of
/// them. The tensor is cut into a piece for each rank, its owner. Blocks of the same index on all ranks work together
/// in rounds, each of which moves one slot's worth of every piece. A block has two slots for each sender, one for terms
/// and one for results:
///
///     from --scatter--> the owner's terms --sum--> every rank's results --collect--> to
///                                        ^                             ^
///                                   all report                    all report
///
/// Each report also says that the other kind of slot may be written again.
template <DType Type>
struct TwoShot {
  using Params = TwoShotParams;
  struct Shared {};
  static constexpr int threads = Params::threads;
  static constexpr int blocks_per_sm = 1;

  static constexpr int count = 16 / size_of(Type);
  static constexpr int depth = 4;  ///< Groups that a thread has in flight.
  using Access = RunAccess<count>;
  using Group = Packed<Type, count>;

  /// A set of threads that copy together, and this thread's index among them.
  struct Team {
    int place;
    int size;
  };

  class Round {
   public:
    TILEWEFT_DEVICE Round(const Params& params, int round)
        : params_(params),
          world_(params.call.world),
          first_((std::int64_t{round} * ptx::block_count() + ptx::block_index()) * params.slot_vectors) {}

    TILEWEFT_DEVICE void scatter() const {
      if (params_.root >= 0 && params_.root != world_.rank) return;
      share_peers([&](int peer, Team team) {
        const Access piece(params_.cut.piece(params_.from, peer));
        Group* to = device::on_rank(world_, terms(world_.rank), peer);
        move(
            team, share_of(piece), [&](int i) { return piece.template load<Type>(first_ + i); },
            [&](int i, const Group& group) { to[i] = group; });
      });
    }

    /// Stores this rank's piece in every rank's results: the sum of the terms for an all-reduce, the root's term for a
    /// broadcast, or this rank's input for an all-gather.
    TILEWEFT_DEVICE void pass_on() const {
      const Access own(params_.scatters ? params_.cut.piece(params_.to, world_.rank) : Run::all_of(params_.from));
      const auto to_all = [&](int i, const Group& group) {
        for_each_peer([&](int peer) { device::store(world_, results(world_.rank) + i, group, peer); });
      };
      if (!params_.scatters)
        return move(
            {ptx::thread_index(), threads}, share_of(own), [&](int i) { return own.template load<Type>(first_ + i); },
            to_all);
      if (params_.root >= 0)
        return move(
            {ptx::thread_index(), threads}, share_of(own), [&](int i) { return terms(params_.root)[i]; }, to_all);
      sum(share_of(own), true,
          [&](int i, const Access::Values& sums) { to_all(i, Access::template rounded<Type>(sums)); });
    }

    /// Ends a reduce-scatter: sums the terms into this rank's output.
    TILEWEFT_DEVICE void keep(bool is_valid) const {
      const Access own(Run::all_of(params_.to));
      sum(share_of(own), is_valid, [&](int i, const Access::Values& sums) {
        with_type(params_.to.dtype, [&]<DType Out>() { own.store(first_ + i, Access::template rounded<Out>(sums)); });
      });
    }

    TILEWEFT_DEVICE void collect(bool is_valid) const {
      const auto spoiled = std::bit_cast<Group>(Vector{{~0U, ~0U, ~0U, ~0U}});
      share_peers([&](int peer, Team team) {
        const Access piece(params_.cut.piece(params_.to, peer));
        move(
            team, share_of(piece), [&](int i) { return is_valid ? results(peer)[i] : spoiled; },
            [&](int i, const Group& group) { piece.store(first_ + i, group); });
      });
    }

   private:
    [[nodiscard]] TILEWEFT_DEVICE Group* terms(int sender) const {
      const std::int64_t slot = std::int64_t{ptx::block_index()} * 2 * world_.size + sender;
      return reinterpret_cast<Group*>(internals(world_).own.heap) + slot * params_.slot_vectors;
    }
    [[nodiscard]] TILEWEFT_DEVICE Group* results(int sender) const { return terms(world_.size + sender); }

    [[nodiscard]] TILEWEFT_DEVICE int share_of(const Access& piece) const {
      return static_cast<int>(std::clamp<std::int64_t>(piece.groups() - first_, 0, params_.slot_vectors));
    }

    /// Each rank starts at a different peer, so that no link carries all ranks' traffic at once.
    template <class Action>
    TILEWEFT_DEVICE void for_each_peer(const Action& action) const {
      TILEWEFT_NO_UNROLL
      for (int peer = world_.rank + 1; peer <= world_.rank + world_.size; ++peer)
        action(peer < world_.size ? peer : peer - world_.size);
    }

    /// Teams of warps serve the peers concurrently, so that small pieces do not cost a latency for each peer.
    template <class Action>
    TILEWEFT_DEVICE void share_peers(const Action& action) const {
      int teams = 1;
      while (2 * teams <= std::min(world_.size, threads / warp_size)) teams *= 2;
      const int size = threads / teams;
      TILEWEFT_NO_UNROLL
      for (int distance = ptx::thread_index() / size; distance < world_.size; distance += teams)
        action((world_.rank + 1 + distance) % world_.size, Team{ptx::thread_index() % size, size});
    }

    template <class Load, class Store>
    TILEWEFT_DEVICE static void move(Team team, int groups, const Load& load, const Store& store) {
      TILEWEFT_NO_UNROLL
      for (int first = team.place; first < groups; first += depth * team.size) {
        std::array<Group, depth> held{};
        TILEWEFT_UNROLL
        for (int i = 0; i < depth; ++i) {
          if (first + i * team.size < groups) held[i] = load(first + i * team.size);
        }
        TILEWEFT_UNROLL
        for (int i = 0; i < depth; ++i) {
          if (first + i * team.size < groups) store(first + i * team.size, held[i]);
        }
      }
    }

    template <class Store>
    TILEWEFT_DEVICE void sum(int groups, bool is_valid, const Store& store) const {
      TILEWEFT_NO_UNROLL
      for (int i = ptx::thread_index(); i < groups; i += threads) {
        typename Access::Values sums;
        sums.fill(is_valid ? -0.0F : not_a_number);
        add_in_order<Type, 8>(sums, is_valid ? world_.size : 0,
                              [&](int rank) { return reinterpret_cast<const std::byte*>(terms(rank) + i); });
        store(i, sums);
      }
    }

    const Params& params_;
    DeviceHandle world_;
    std::int64_t first_;  ///< This block's first group of each piece.
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Signals signals(params.call);
    const bool is_first_warp = ptx::thread_index() < warp_size;
    if (is_first_warp && ptx::block_index() == 0) signals.announce();
    bool is_valid = ptx::all_in_block(!is_first_warp || signals.meet());

    for (int number = 0; number < params.rounds; ++number) {
      const Round round(params, number);
      if (is_valid && params.scatters) round.scatter();
      if (is_valid && (params.scatters || number > 0)) is_valid = all_report(params, signals, 2 * number);
      if (!params.gathers) {
        round.keep(is_valid);
      } else if (is_valid) {
        round.pass_on();
      }
      if (is_valid && (params.gathers || number + 1 < params.rounds))
        is_valid = all_report(params, signals, 2 * number + 1);
      if (params.gathers) round.collect(is_valid);
    }
    ptx::sync_block();
    if (ptx::thread_index() == 0) Signals::finish(params.call);
  }

  /// Block-wide: reports `step` to every rank, and waits for their reports. Returns false if the world fails first.
  TILEWEFT_DEVICE static bool all_report(const Params& params, const Signals& signals, int step) {
    const int ranks = params.call.world.size;
    ptx::sync_block();
    for (int peer = ptx::thread_index(); peer < ranks; peer += threads) signals.report(peer, ptx::block_index(), step);
    bool arrived = true;
    for (int peer = ptx::thread_index(); arrived && peer < ranks; peer += threads)
      arrived = signals.await(peer, ptx::block_index(), step);
    return ptx::all_in_block(arrived);
  }
};

const KernelTable table{describe<TwoShot<DType::f16>>("two_shot_f16"), describe<TwoShot<DType::bf16>>("two_shot_bf16"),
                        describe<TwoShot<DType::f32>>("two_shot_f32")};

}  // namespace
}  // namespace tileweft::detail::comm
