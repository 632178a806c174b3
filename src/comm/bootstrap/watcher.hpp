#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "comm/bootstrap/meeting.hpp"
#include "tileweft/detail/segment.hpp"

namespace tileweft::detail::comm {

/// A thread that monitors ranks that are processes. It marks ranks that have exited, so that a wait for one need not
/// last until the deadline. It also notes ranks whose heartbeat has stopped, so that a timeout blames the right rank.
class Watcher {
 public:
  /// `words` has every rank's `HostWords`, which must outlive this object.
  Watcher(std::unique_ptr<LocalChannel> channel, int rank, std::vector<HostWords*> words, double timeout_seconds);

  /// The first rank that is alive but whose heartbeat has stopped. Returns `suspect` if it has stopped too, or none
  /// has.
  [[nodiscard]] int stopped_rank_or(int suspect) const;

 private:
  void watch(const std::stop_token& stop);

  std::unique_ptr<LocalChannel> channel_;
  int rank_;
  std::vector<HostWords*> words_;
  std::chrono::duration<double> patience_;
  std::vector<std::atomic<bool>> is_stopped_;
  std::jthread thread_;
};

}  // namespace tileweft::detail::comm
