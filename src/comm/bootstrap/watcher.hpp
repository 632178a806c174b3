#pragma once

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "comm/bootstrap/sockets/mesh.hpp"
#include "tileweft/detail/segment.hpp"

namespace tileweft::detail::comm {

/// A thread that keeps watch over ranks that are processes. It marks those that have ended, so that a wait for one
/// need not last until the deadline, and notes those that have stopped, so that the right one is blamed.
class Watcher {
 public:
  /// `words` are every rank's, and must outlive it.
  Watcher(Mesh mesh, int rank, std::vector<HostWords*> words, double timeout_seconds);

  /// The first rank whose process has neither ended nor run for a while, unless `suspect` is such a one too.
  [[nodiscard]] int stopped_rank_or(int suspect) const;

 private:
  void watch(const std::stop_token& stop);

  Mesh mesh_;
  int rank_;
  std::vector<HostWords*> words_;
  std::chrono::duration<double> patience_;
  std::vector<std::atomic<bool>> is_stopped_;
  std::jthread thread_;
};

}  // namespace tileweft::detail::comm
