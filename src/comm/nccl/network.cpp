#include "comm/nccl/network.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace tileweft::detail::comm {
namespace {

using namespace std::chrono_literals;

constexpr auto beat = 50ms;
/// How long a rank that sees trouble waits for a message that explains it.
constexpr auto grace = 1s;

/// The message that a rank broadcasts. If `meetings` has risen, the new mailbox's contents follow.
struct News {
  std::uint64_t failure;
  std::uint64_t phase;
  std::uint64_t meetings;
};

void fail_once(HostWords& words, std::uint64_t failure) {
  std::uint64_t healthy = 0;
  std::atomic_ref(words.failure).compare_exchange_strong(healthy, failure);
}

Phase phase_of(HostWords& words) { return Phase::unpack(std::atomic_ref(words.phase)); }

}  // namespace

Network::Network(std::unique_ptr<BroadcastChannel> channel, int rank, int size, HostWords& own, double timeout_seconds,
                 Carrier carrier)
    : channel_(std::move(channel)),
      rank_(rank),
      own_(own),
      timeout_(timeout_seconds),
      carrier_(std::move(carrier)),
      copies_(size),
      heard_(size, Clock::now()),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Network::give_up(Operation operation) {
  const Clock::time_point end = Clock::now() + grace;
  while (blame_break(operation, 0).cause == Failure::Cause::transport && std::atomic_ref(own_.failure) == 0 &&
         Clock::now() < end)
    std::this_thread::sleep_for(2ms);
  fail_once(own_, blame_break(operation, 0).pack());
}

void Network::watch(const std::stop_token& stop) {
  while (!stop.stop_requested()) take_turn();
  // Linger while peers need this rank: a send ends on the GPU before its bytes have left the machine, and rank 0
  // forwards the other ranks' messages.
  const Clock::time_point end = Clock::now() + std::chrono::ceil<Clock::duration>(timeout_);
  const auto is_needed = [&] {
    const auto is_meeting = [&](const HostWords& other) {
      return &other != &copies_[rank_] && other.is_gone == 0 && other.meetings < told_meetings_;
    };
    return copies_.front().is_gone == 0 &&
           (rank_behind(phase_of(own_).edges, false) || std::ranges::any_of(copies_, is_meeting));
  };
  while (take_turn() && is_needed() && Clock::now() < end) {
  }
  told_ = {};
  tell();
}

bool Network::take_turn() {
  tell();
  for (const BroadcastChannel::Message& message : channel_->receive(2ms)) hear(message);
  if (const std::optional failure = judge(phase_of(own_))) fail_once(own_, failure->pack());
  if (std::atomic_ref(own_.failure) == 0) return true;
  if (!std::exchange(has_aborted_, true)) {
    // The peers must learn the cause before they see their connections break.
    tell();
    for (const BroadcastChannel::Message& message : channel_->receive(0ms)) hear(message);
    carrier_.abort();
  }
  return false;
}

// A rank may be two meetings ahead of what its peers have heard, so each mailbox is sent in a message of its own.
void Network::tell() {
  for (bool is_due = Clock::now() - told_ > beat;; is_due = false) {
    const bool has_mail = told_meetings_ < std::atomic_ref(own_.meetings);
    const News news{std::atomic_ref(own_.failure), std::atomic_ref(own_.phase), told_meetings_ += has_mail ? 1 : 0};
    if (std::exchange(told_failure_, news.failure) == news.failure && !has_mail && !is_due) return;
    const std::span head = std::as_bytes(std::span(&news, 1));
    std::vector bytes(head.begin(), head.end());
    const auto& mailbox = own_.mailboxes.at(news.meetings % 2);
    if (has_mail) bytes.insert(bytes.end(), mailbox.begin(), mailbox.end());
    channel_->post(bytes);
    told_ = Clock::now();
  }
}

void Network::hear(const BroadcastChannel::Message& message) {
  if (message.from < 0) return;
  HostWords& words = copies_[message.from];
  if (message.bytes.size() < sizeof(News)) {
    std::atomic_ref(words.is_gone) = 1;
    return;
  }
  News news{};
  std::memcpy(&news, message.bytes.data(), sizeof news);
  auto& mailbox = words.mailboxes.at(news.meetings % 2);
  if (message.bytes.size() == sizeof news + mailbox.size())
    std::ranges::copy(std::span(message.bytes).subspan(sizeof news), mailbox.begin());
  std::atomic_ref(words.meetings) = news.meetings;
  std::atomic_ref(words.phase) = news.phase;
  heard_[message.from] = Clock::now();
  fail_once(own_, news.failure);
}

std::optional<Failure> Network::judge(Phase phase) {
  const Clock::time_point now = Clock::now();
  if (std::exchange(edges_, phase.edges) != phase.edges) {
    edge_seen_ = now;
    trouble_seen_.reset();
  }
  if (!phase.is_in_call()) return std::nullopt;
  const auto call = static_cast<std::uint32_t>(phase.call());
  const auto failure = [&](Failure::Cause cause, int culprit) {
    return Failure{cause, phase.operation, rank_, culprit, call};
  };
  // A rank that left silently may have done its part since its last message, so the call gets a moment to end.
  const std::optional gone = rank_behind(phase.edges + 1, true);
  if (!trouble_seen_ && (gone || carrier_.has_failed())) trouble_seen_ = now;
  if (trouble_seen_ && (now - *trouble_seen_ > grace || now - edge_seen_ > timeout_))
    return gone ? failure(Failure::Cause::abandoned, *gone) : blame_break(phase.operation, call);
  if (now - edge_seen_ > timeout_) return failure(Failure::Cause::timeout, late_rank(phase));
  return std::nullopt;
}

Failure Network::blame_break(Operation operation, std::uint32_t call) {
  for (int rank = 0; rank < std::ssize(copies_); ++rank) {
    if (rank != rank_ && std::atomic_ref(copies_[rank].is_gone) != 0)
      return {Failure::Cause::abandoned, operation, rank_, rank, call};
  }
  return {Failure::Cause::transport, operation, rank_, rank_, call};
}

int Network::late_rank(Phase phase) {
  heard_[rank_] = Clock::now();
  // If rank 0 is silent, all ranks seem silent, so the first silent rank is blamed.
  const auto silent = std::ranges::find_if(heard_, [&](Clock::time_point time) {
    return heard_[rank_] - time > std::clamp<std::chrono::duration<double>>(timeout_ / 2, 4 * beat, 5s);
  });
  if (silent != heard_.end()) return static_cast<int>(silent - heard_.begin());
  return rank_behind(phase.edges, false).value_or((rank_ + 1) % static_cast<int>(copies_.size()));
}

std::optional<int> Network::rank_behind(std::uint64_t edges, bool is_gone) {
  for (int rank = 0; rank < std::ssize(copies_); ++rank) {
    if (rank != rank_ && (copies_[rank].is_gone != 0) == is_gone && phase_of(copies_[rank]).edges < edges) return rank;
  }
  return std::nullopt;
}

}  // namespace tileweft::detail::comm
