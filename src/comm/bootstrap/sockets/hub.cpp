#include "comm/bootstrap/sockets/hub.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <thread>

#include "runtime/fail.hpp"

namespace tileweft::detail::comm {
namespace {

using namespace std::chrono_literals;

/// What comes before each message.
struct Header {
  int from;
  std::uint32_t bytes;
};

/// The sender of a message that says why a rank gave up.
constexpr int from_nobody = -1;

void send(tcp::Connection& connection, int from, std::span<const std::byte> bytes) {
  connection.send_value(Header{from, static_cast<std::uint32_t>(bytes.size())});
  connection.send(bytes);
}

std::optional<Hub::Message> take(tcp::Connection& connection) {
  std::vector<std::byte>& received = connection.received;
  const std::optional header = connection.peek<Header>();
  if (!header || received.size() < sizeof(Header) + header->bytes) return std::nullopt;
  const auto begin = received.begin() + sizeof(Header);
  Hub::Message message{header->from, {begin, begin + header->bytes}};
  received.erase(received.begin(), begin + header->bytes);
  return message;
}

std::string reason_in(const Hub::Message& message) {
  return {reinterpret_cast<const char*>(message.bytes.data()), message.bytes.size()};
}

}  // namespace

Hub::Hub(const Place& place, const tcp::Listener& listener, double timeout_seconds, Claim* claim)
    : place_(place),
      timeout_(timeout_seconds),
      connections_(place.rank == 0 ? place.size : 1),
      has_left_(connections_.size()),
      gathered_(place.size) {
  place.rank == 0 ? await_others(listener, claim) : await_root(claim);
  has_met_stranger_ = false;
}

// A socket that is closed with unread messages drops its unsent ones, so both directions are drained first.
Hub::~Hub() {
  for (const auto end = Clock::now() + 1s;
       std::ranges::any_of(connections_, &tcp::Connection::is_open) && Clock::now() < end;) {
    for (tcp::Connection& connection : connections_) {
      connection.pump();
      if (connection.is_open() && !connection.has_unsent()) connection.end_sending();
    }
    tcp::wait_for_any(connections_, 1ms);
  }
}

void Hub::await_others(const tcp::Listener& listener, Claim* claim) {
  // Connections that stay silent must not use up this process's descriptors. A rank that gets dropped reconnects.
  const std::size_t most_callers = connections_.size() + 64;
  std::deque<Caller> callers;
  for (const auto end = Clock::now() + timeout_;; std::this_thread::sleep_for(1ms)) {
    for (std::size_t taken = 0; taken < most_callers / 2; ++taken) {
      Descriptor socket = tcp::accept(listener);
      if (!socket.is_open()) break;
      if (callers.size() == most_callers) callers.pop_front();
      Caller& caller = callers.emplace_back(Caller{tcp::Connection(std::move(socket)), random_number()});
      caller.connection.send_value(caller.challenge);
    }
    for (tcp::Connection& connection : connections_) hears_from(connection);
    std::erase_if(callers, [&](Caller& caller) { return admit(caller); });
    check(claim);
    std::vector<int> missing;
    for (int rank = 1; rank < place_.size; ++rank) {
      if (!connections_[rank].is_open()) missing.push_back(rank);
    }
    if (missing.empty()) break;
    if (Clock::now() > end) give_up_on(missing);
  }
  post(std::as_bytes(std::span("all have come")));
  for (tcp::Connection& connection : connections_) connection.pump();
}

bool Hub::admit(Caller& caller) {
  tcp::Connection& connection = caller.connection;
  connection.pump();
  const std::optional greeting = connection.take<Greeting>();
  if (!greeting) return !connection.is_open();
  if (!place_.token.admits(*greeting, caller.challenge)) {
    has_met_stranger_ = true;
    return true;
  }
  connection.send_value(place_.token.welcome(*greeting));
  std::string fault;
  if (greeting->size != place_.size) {
    fault = fmt::format("the size is {} on rank {}, but {} on rank 0", greeting->size, greeting->rank, place_.size);
  } else if (greeting->rank <= 0 || greeting->rank >= place_.size || connections_[greeting->rank].is_open()) {
    fault = describe_second_claim(greeting->rank);
  }
  (fault.empty() ? connections_[greeting->rank] : connections_.front()) = std::move(connection);
  if (!fault.empty()) give_up(fault);
  return true;
}

void Hub::await_root(Claim* claim) {
  tcp::Connection& root = connections_.front();
  // Rank 0 knows better which rank is missing, so once it has been reached, it gets 5 more seconds to say so.
  for (const auto end = Clock::now() + timeout_; Clock::now() < end + (root.is_open() ? 5s : 0s);) {
    if (!root.is_open()) call_root(end, claim);
    check(claim);
    if (hears_from(root)) return;
    tcp::wait_for_any(connections_, has_met_stranger_ && !root.is_open() ? 100ms : 10ms);
  }
  give_up(fmt::format("rank {} waited {:g} s for rank 0 to answer at {}{}", place_.rank, timeout_.count(),
                      place_.address, hint()));
}

// The listener at the address may belong to another job, or to this job's previous world.
void Hub::call_root(std::chrono::time_point<Clock, std::chrono::duration<double>> end, Claim* claim) {
  tcp::Connection callee(tcp::connect(place_.address, 1s));
  const auto next_word = [&] {
    for (callee.pump(); callee.is_open() && !callee.peek<std::uint64_t>() && Clock::now() < end; callee.pump()) {
      if (claim != nullptr && claim->is_contested()) break;
      tcp::wait_for_any(std::span(&callee, 1), 10ms);
    }
    return callee.take<std::uint64_t>();
  };
  const std::optional challenge = next_word();
  if (!challenge) return;
  const Greeting greeting = place_.token.greet(*challenge, place_.rank, place_.size);
  callee.send_value(greeting);
  has_met_stranger_ = next_word() != place_.token.welcome(greeting);
  if (!has_met_stranger_) connections_.front() = std::move(callee);
}

void Hub::check(Claim* claim) {
  if (claim != nullptr && claim->is_contested()) give_up(describe_second_claim(place_.rank));
}

bool Hub::hears_from(tcp::Connection& connection) {
  connection.pump();
  const std::optional message = take(connection);
  if (message && message->from == from_nobody) give_up(reason_in(*message));
  return message.has_value();
}

std::string Hub::own_host() const {
  std::string host;
  for (const tcp::Connection& connection : connections_) {
    if (connection.is_open() && (host.empty() || tcp::is_loopback(host))) host = tcp::host_of(connection.socket());
  }
  return host;
}

void Hub::pass_on(const Message& message) {
  for (int rank = 0; rank < std::ssize(connections_); ++rank) {
    if (rank != message.from) send(connections_[rank], message.from, message.bytes);
  }
}

void Hub::post(std::span<const std::byte> bytes) { pass_on({place_.rank, {bytes.begin(), bytes.end()}}); }

std::vector<Hub::Message> Hub::receive(std::chrono::milliseconds moment) {
  tcp::wait_for_any(connections_, moment);
  std::vector<Message> messages;
  for (int rank = place_.rank == 0 ? 1 : 0; rank < std::ssize(connections_); ++rank) {
    tcp::Connection& connection = connections_[rank];
    connection.pump();
    for (std::optional message = take(connection); message; message = take(connection)) {
      if (message->from >= from_nobody && message->from < place_.size) messages.push_back(*std::move(message));
    }
    if (!connection.is_open() && std::exchange(has_left_[rank], 1) == 0) messages.push_back({rank, {}});
  }
  if (place_.rank == 0) std::ranges::for_each(messages, [&](const Message& message) { pass_on(message); });
  return messages;
}

void Hub::all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
  post(mine);
  gathered_[place_.rank].emplace_back(mine.begin(), mine.end());
  for (const auto end = Clock::now() + timeout_;;) {
    std::vector<int> missing;
    for (int rank = 0; rank < place_.size; ++rank) {
      if (gathered_[rank].empty()) missing.push_back(rank);
    }
    if (missing.empty() && std::ranges::none_of(connections_, &tcp::Connection::has_unsent)) break;
    if (!missing.empty() && place_.rank != 0 && has_left_.front() != 0) give_up("rank 0 has left");
    if (Clock::now() > end) give_up_on(missing);
    for (Message& message : receive(10ms)) {
      if (message.from == from_nobody) give_up(reason_in(message));
      gathered_[message.from].push_back(std::move(message.bytes));
    }
  }
  for (int rank = 0; rank < place_.size; ++rank) {
    const std::vector<std::byte>& bytes = gathered_[rank].front();
    if (bytes.size() != mine.size())
      give_up(fmt::format("rank {} {}", rank, bytes.empty() ? "has left" : "runs another version of Tileweft"));
    std::ranges::copy(bytes, all.subspan(rank * mine.size()).begin());
    gathered_[rank].pop_front();
  }
}

void Hub::give_up_on(const std::vector<int>& ranks) {
  give_up(fmt::format("rank {} waited {:g} s for rank {} to join{}", place_.rank, timeout_.count(),
                      fmt::join(ranks, " and rank "), hint()));
}

std::string_view Hub::hint() const {
  return has_met_stranger_ ? "; it met a process of another job, or one with another TILEWEFT_JOB" : "";
}

void Hub::give_up(const std::string& reason) {
  for (tcp::Connection& connection : connections_) {
    send(connection, from_nobody, std::as_bytes(std::span(reason)));
    connection.pump();
  }
  fail(ErrorKind::world_failed, "World: {}", reason);
}

Endpoint open_endpoint(std::string host) {
  if (host.empty()) host = tcp::own_hosts(from_this_process("NCCL_SOCKET_IFNAME")).front();
  tcp::Listener listener = tcp::listen(host + ":0");
  return {fmt::format("{}:{}", host, tcp::port_of(listener)), std::move(listener)};
}

std::unique_ptr<BroadcastChannel> open_broadcast_channel(const Endpoint& root, std::uint64_t secret, int rank, int size,
                                                         double timeout_seconds) {
  const Hub::Place place{root.address, Token(std::to_string(secret)), rank, size};
  return std::make_unique<Hub>(place, root.handles, timeout_seconds);
}

}  // namespace tileweft::detail::comm
