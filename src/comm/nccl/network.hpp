#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "comm/bootstrap/meeting.hpp"
#include "comm/nccl/phase.hpp"

namespace tileweft::detail::comm {

/// A thread that stands in for shared memory between hosts. It sends this rank's `HostWords` to the other ranks, and
/// keeps copies of theirs. It also enforces the deadline, since NCCL's kernels have none.
class Network {
 public:
  /// Callbacks to the library that moves the data, which is NCCL outside tests.
  struct Carrier {
    std::function<bool()> has_failed;
    std::function<void()> abort;
  };

  /// `own` must outlive this object.
  Network(std::unique_ptr<BroadcastChannel> channel, int rank, int size, HostWords& own, double timeout_seconds,
          Carrier carrier);

  [[nodiscard]] HostWords& words_of(int rank) { return rank == rank_ ? own_ : copies_[rank]; }

  /// Fails the world after the carrier has refused a call. It first waits a moment, to learn whether a rank has left.
  void give_up(Operation operation);

 private:
  using Clock = std::chrono::steady_clock;

  void watch(const std::stop_token& stop);
  /// One round of sending, receiving and checking. Returns false once the world has failed.
  bool take_turn();
  void tell();
  void hear(const BroadcastChannel::Message& message);
  /// The failure that keeps this rank's GPU from ending its current call, if one is known by now.
  [[nodiscard]] std::optional<Failure> judge(Phase phase);
  /// Blames a broken carrier on a rank that has left, if any: that is the usual cause, even if the rank did its part.
  [[nodiscard]] Failure blame_break(Operation operation, std::uint32_t call);
  [[nodiscard]] int late_rank(Phase phase);
  /// The first peer whose `Phase::edges` is below `edges`, among those that have left (`is_gone`) or those that remain.
  [[nodiscard]] std::optional<int> rank_behind(std::uint64_t edges, bool is_gone);

  std::unique_ptr<BroadcastChannel> channel_;
  int rank_;
  HostWords& own_;
  std::chrono::duration<double> timeout_;
  Carrier carrier_;
  std::vector<HostWords> copies_;         ///< By rank.
  std::vector<Clock::time_point> heard_;  ///< By rank: when its last message came.

  std::uint64_t told_meetings_ = 0;
  std::uint64_t told_failure_ = 0;
  Clock::time_point told_;
  std::uint64_t edges_ = 0;
  Clock::time_point edge_seen_;
  std::optional<Clock::time_point> trouble_seen_;
  bool has_aborted_ = false;
  std::jthread thread_;
};

}  // namespace tileweft::detail::comm
