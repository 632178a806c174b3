#include "comm/bootstrap/thread_group.hpp"

#include <algorithm>

#include "runtime/fail.hpp"

namespace tileweft::detail::comm {

void ThreadGroup::all_gather(int rank, std::span<const std::byte> mine, std::span<std::byte> all) {
  std::unique_lock lock(mutex_);
  const auto first_absent = [&] { return std::ranges::find(present_, false) - present_.begin(); };
  const std::uint64_t meeting = meetings_;
  contributions_[rank].assign(mine.begin(), mine.end());
  present_[rank] = true;
  if (failure_.empty() && first_absent() == std::ssize(present_)) {
    gathered_.clear();
    for (const std::vector<std::byte>& bytes : contributions_)
      gathered_.insert(gathered_.end(), bytes.begin(), bytes.end());
    present_.assign(present_.size(), false);
    ++meetings_;
    changed_.notify_all();
  } else if (!changed_.wait_for(lock, timeout_, [&] { return meetings_ != meeting || !failure_.empty(); })) {
    failure_ = fmt::format("rank {} waited {:g} s for rank {}", rank, timeout_.count(), first_absent());
    changed_.notify_all();
  }
  if (meetings_ == meeting) fail(ErrorKind::world_failed, "World: {}", failure_);
  std::copy_n(gathered_.begin(), std::min(gathered_.size(), all.size()), all.begin());
}

void ThreadGroup::leave(int rank) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = fmt::format("rank {} has left", rank);
  changed_.notify_all();
}

}  // namespace tileweft::detail::comm
