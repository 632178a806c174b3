#include "runtime/counters.hpp"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace tileweft::detail {
namespace {

/// A set of counters for each stream, and for each stream of each graph. No set is reclaimed, since a graph may outlive
/// everything else.
class Pool {
 public:
  int* find(int gpu, Stream stream) {
    int*& set = sets_[driver::order_name(gpu, stream)];
    if (set != nullptr) return set;
    if (used_ == sets_per_chunk) {
      chunks_.push_back(driver::allocate_zeroed(gpu, sizeof(int) * counter_count * sets_per_chunk));
      used_ = 0;
    }
    return set = reinterpret_cast<int*>(chunks_.back().get()) + counter_count * used_++;
  }

 private:
  static constexpr std::ptrdiff_t sets_per_chunk = 512;

  std::map<std::pair<std::uint64_t, std::uint64_t>, int*> sets_;
  std::vector<driver::Memory> chunks_;
  std::ptrdiff_t used_ = sets_per_chunk;
};

}  // namespace

int* counters_of(const Queue& queue) {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, Pool>;  // Never freed: at exit, CUDA may have shut down first.
  const std::scoped_lock lock(mutex);
  return pools[queue.device.index].find(queue.device.index, queue.stream);
}

}  // namespace tileweft::detail
