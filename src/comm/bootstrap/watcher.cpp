#include "comm/bootstrap/watcher.hpp"

#include <algorithm>

namespace tileweft::detail::comm {

using namespace std::chrono_literals;

Watcher::Watcher(std::unique_ptr<LocalChannel> channel, int rank, std::vector<HostWords*> words, double timeout_seconds)
    : channel_(std::move(channel)),
      rank_(rank),
      words_(std::move(words)),
      patience_(std::clamp(timeout_seconds / 2, 0.1, 5.0)),
      is_stopped_(words_.size()),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

int Watcher::stopped_rank_or(int suspect) const {
  const auto stopped = std::ranges::find_if(is_stopped_, [](const std::atomic<bool>& each) { return each.load(); });
  return is_stopped_[suspect] || stopped == is_stopped_.end() ? suspect
                                                              : static_cast<int>(stopped - is_stopped_.begin());
}

void Watcher::watch(const std::stop_token& stop) {
  using Clock = std::chrono::steady_clock;
  std::vector last_beats(words_.size(), std::pair(std::uint64_t{0}, Clock::now()));
  while (!stop.stop_requested()) {
    ++std::atomic_ref(words_[rank_]->heartbeat);
    for (const int rank : channel_->poll_departures(20ms)) std::atomic_ref(words_[rank]->is_gone) = 1;
    for (std::size_t rank = 0; rank < words_.size(); ++rank) {
      auto& [count, time] = last_beats[rank];
      const std::uint64_t now = std::atomic_ref(words_[rank]->heartbeat);
      if (std::exchange(count, now) != now) time = Clock::now();
      is_stopped_[rank] = Clock::now() - time > patience_ && std::atomic_ref(words_[rank]->is_gone) == 0;
    }
  }
  channel_->hang_up();
}

}  // namespace tileweft::detail::comm
