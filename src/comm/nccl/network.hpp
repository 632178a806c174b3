#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "comm/bootstrap/sockets/hub.hpp"
#include "comm/nccl/phase.hpp"

namespace tileweft::detail::comm {

/// A thread that stands in for shared memory between hosts. It tells the other ranks of this one's `HostWords`, and
/// keeps copies of theirs. It also keeps the deadline, since NCCL's kernels have none.
class Network {
 public:
  /// How it reaches what moves the data.
  struct Carrier {
    std::function<bool()> has_failed;
    std::function<void()> abort;
  };

  /// `own` must outlive it.
  Network(Hub hub, int rank, int size, HostWords& own, double timeout_seconds, Carrier carrier);

  [[nodiscard]] HostWords& words_of(int rank) { return rank == rank_ ? own_ : copies_[rank]; }

  /// Fails the world, for a carrier that has refused a call. It first waits a moment to hear of a rank that has left.
  void give_up(Operation operation);

 private:
  using Clock = std::chrono::steady_clock;

  void watch(const std::stop_token& stop);
  /// Returns false once the world has failed.
  bool take_turn();
  void tell();
  void hear(const Hub::Message& message);
  /// Why the call that this rank's GPU is in cannot end, if that is known by now.
  [[nodiscard]] std::optional<Failure> judge(Phase phase);
  /// A carrier usually breaks because a rank has left, even one that had done its part.
  [[nodiscard]] Failure blame_break(Operation operation, std::uint32_t call);
  [[nodiscard]] int late_rank(Phase phase);
  /// The first rank with fewer edges that has left, or that has not.
  [[nodiscard]] std::optional<int> rank_behind(std::uint64_t edges, bool is_gone);

  Hub hub_;
  int rank_;
  HostWords& own_;
  std::chrono::duration<double> timeout_;
  Carrier carrier_;
  std::vector<HostWords> copies_;         ///< By rank.
  std::vector<Clock::time_point> heard_;  ///< When each last spoke.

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
