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

/// The rendezvous of ranks that are threads of one process.
class ThreadGroup {
 public:
  ThreadGroup(int size, double timeout_seconds) : timeout_(timeout_seconds), contributions_(size), present_(size) {}

  /// An `AllGatherBytes`. With nothing to gather, it is a barrier.
  void all_gather(int rank, std::span<const std::byte> mine = {}, std::span<std::byte> all = {});
  /// Makes every `all_gather` throw from now on.
  void leave(int rank);

 private:
  std::chrono::duration<double> timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::vector<std::byte>> contributions_;
  std::vector<bool> present_;
  /// The result of the last all-gather. The next cannot end before all have read it.
  std::vector<std::byte> gathered_;
  std::uint64_t meetings_ = 0;
  std::string failure_;
};

}  // namespace tileweft::detail::comm
