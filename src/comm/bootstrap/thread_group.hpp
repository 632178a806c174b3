#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace tileweft::detail::comm {

/// Where the threads of one process meet, as ranks.
class ThreadGroup {
 public:
  ThreadGroup(int size, double timeout_seconds) : timeout_(timeout_seconds), contributions_(size), present_(size) {}

  [[nodiscard]] int size() const { return static_cast<int>(contributions_.size()); }

  /// An `AllGatherBytes`. With nothing to gather, it is a barrier.
  void all_gather(int rank, std::span<const std::byte> mine = {}, std::span<std::byte> all = {});
  /// Makes every meeting throw, from now on.
  void leave(int rank);

 private:
  std::chrono::duration<double> timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::vector<std::byte>> contributions_;
  std::vector<bool> present_;
  std::vector<std::byte> gathered_;  ///< Of the last meeting. The next cannot end before all have read it.
  std::uint64_t meetings_ = 0;
  std::string failure_;
};

}  // namespace tileweft::detail::comm
