#include "comm/bootstrap/sockets/claim.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>

#include "comm/bootstrap/lineage.hpp"
#include "comm/bootstrap/sockets/local.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::comm {
namespace {

using namespace std::chrono_literals;

constexpr char second_claim = 'c';

/// A socket outlives its process if a forked child has it too. The ID is 0 for a process of another container.
bool has_ended(pid_t process) { return process > 0 && ::kill(process, 0) != 0 && errno == ESRCH; }

}  // namespace

std::string describe_second_claim(int rank) {
  return fmt::format(
      "two processes are rank {}, so another job has this one's name or has left a rank behind; end it, or give each "
      "job its own name (TILEWEFT_JOB, torchrun's --rdzv-id, or the argument of meet)",
      rank);
}

Claim::Claim(const Token& token, int rank, Holder holder) : token_(token), rank_(rank) {
  const std::string name = sockets::name_of(token.label(), rank) + "/claim";
  listener_ = sockets::listen(name);
  if (listener_.is_open()) return;
  const Descriptor first = sockets::connect(name);
  if (!first.is_open()) return;
  const pid_t process = sockets::process_at(first);
  if (has_ended(process) || (holder == Holder::family && std::ranges::count(lineage(), process, &Process::id) > 0))
    return;
  // The holder may be too busy to send a challenge, so the token's label serves as the challenge.
  sockets::send_value(first, second_claim, token.greet(token.label(), rank, 0));
  fail(ErrorKind::world_failed, "World: {}", describe_second_claim(rank));
}

// The shutdown wakes the thread, and ends the claim even if a forked child also has the socket.
Claim::~Claim() {
  thread_.request_stop();
  ::shutdown(listener_.get(), SHUT_RDWR);
}

bool Claim::is_contested() {
  for (Descriptor caller = sockets::accept(listener_); caller.is_open(); caller = sockets::accept(listener_))
    callers_.push_back(std::move(caller));
  std::erase_if(callers_, [&](const Descriptor& caller) {
    const std::optional received = sockets::receive(caller);
    const std::optional greeting = received ? received->value<Greeting>(second_claim) : std::nullopt;
    if (greeting && greeting->rank == rank_ && token_.admits(*greeting, token_.label())) is_contested_ = true;
    return received.has_value();
  });
  return is_contested_;
}

void Claim::watch(std::function<void()> tell) {
  thread_ = std::jthread([this, tell = std::move(tell)](const std::stop_token& stop) {
    while (listener_.is_open() && !stop.stop_requested()) {
      try {
        if (is_contested()) return tell();
        sockets::poll(std::span(&listener_, 1), POLLIN, callers_.empty() ? 200ms : 2ms);
      } catch (const Error&) {  // This process has no descriptor to spare, for now.
        std::this_thread::sleep_for(200ms);
      }
    }
  });
}

}  // namespace tileweft::detail::comm
