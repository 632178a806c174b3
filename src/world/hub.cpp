#include "world/hub.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <thread>

#include "runtime/fail.hpp"
#include "world/signature.hpp"

namespace tileweft::detail {
namespace {

using namespace std::chrono_literals;

/// What a rank first says.
struct Greeting {
  std::uint64_t token;
  int rank;
  int size;
};

/// What comes before each message.
struct Header {
  int from;
  std::uint32_t bytes;
};

/// The sender of a message that says why a rank gave up.
constexpr int from_nobody = -1;

template <class Value>
std::optional<Value> peek(const tcp::Connection& connection) {
  Value value{};
  if (connection.received.size() < sizeof value) return std::nullopt;
  std::memcpy(&value, connection.received.data(), sizeof value);
  return value;
}

void send(tcp::Connection& connection, int from, std::span<const std::byte> bytes) {
  const Header header{from, static_cast<std::uint32_t>(bytes.size())};
  connection.send(std::as_bytes(std::span(&header, 1)));
  connection.send(bytes);
}

std::optional<Hub::Message> take(tcp::Connection& connection) {
  std::vector<std::byte>& received = connection.received;
  const std::optional header = peek<Header>(connection);
  if (!header || received.size() < sizeof(Header) + header->bytes) return std::nullopt;
  const auto begin = received.begin() + sizeof(Header);
  Hub::Message message{header->from, {begin, begin + header->bytes}};
  received.erase(received.begin(), begin + header->bytes);
  return message;
}

}  // namespace

Hub::Hub(const Place& place, const Descriptor& listener, double timeout_seconds)
    : place_(place),
      timeout_(timeout_seconds),
      connections_(place.rank == 0 ? place.size : 1),
      has_left_(connections_.size()),
      gathered_(place.size) {
  place.rank == 0 ? await_others(listener) : call_root();
}

Hub Hub::at(const Launcher& launcher, double timeout_seconds) {
  if (launcher.root.empty()) {
    fail(ErrorKind::invalid_argument,
         "World: this job spans several machines, so TILEWEFT_ROOT must be HOST:PORT, on rank 0's");
  }
  return {{launcher.root, signature_of(launcher.job), launcher.rank, launcher.size},
          launcher.rank == 0 ? tcp::listen(launcher.root) : Descriptor(),
          timeout_seconds};
}

// A socket that closes with messages unread drops those that it has yet to send.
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

void Hub::await_others(const Descriptor& listener) {
  std::vector<tcp::Connection> callers;
  for (const Clock::time_point end = deadline();; std::this_thread::sleep_for(1ms)) {
    for (Descriptor caller = tcp::accept(listener); caller.is_open(); caller = tcp::accept(listener))
      callers.emplace_back(std::move(caller));
    std::erase_if(callers, [&](tcp::Connection& caller) { return admit(caller); });
    std::vector<int> missing;
    for (int rank = 1; rank < place_.size; ++rank) {
      if (!connections_[rank].is_open()) missing.push_back(rank);
    }
    if (missing.empty()) break;
    if (Clock::now() > end) give_up_on(missing);
  }
  post(std::as_bytes(std::span(&place_.token, 1)));
  for (tcp::Connection& connection : connections_) connection.pump();
}

bool Hub::admit(tcp::Connection& caller) {
  caller.pump();
  const std::optional greeting = peek<Greeting>(caller);
  if (!greeting || greeting->token != place_.token) return greeting || !caller.is_open();
  std::string fault;
  if (greeting->size != place_.size) {
    fault = fmt::format("the size is {} on rank {}, but {} on rank 0", greeting->size, greeting->rank, place_.size);
  } else if (greeting->rank <= 0 || greeting->rank >= place_.size || connections_[greeting->rank].is_open()) {
    fault = fmt::format("two processes are rank {}", greeting->rank);
  }
  caller.received.clear();
  (fault.empty() ? connections_[greeting->rank] : connections_.front()) = std::move(caller);
  if (!fault.empty()) give_up(fault);
  return true;
}

// Until rank 0 answers, whatever listens there may be another job's, or this job's last world's.
void Hub::call_root() {
  tcp::Connection& root = connections_.front();
  const Greeting greeting{place_.token, place_.rank, place_.size};
  // Rank 0 knows better who is missing, so once it has been reached it has longer to say.
  for (const Clock::time_point end = deadline(); Clock::now() < end + (root.is_open() ? 5s : 0s);) {
    if (!root.is_open()) {
      root = tcp::Connection(tcp::connect(place_.address, 1s));
      root.send(std::as_bytes(std::span(&greeting, 1)));
    }
    tcp::wait_for_any(connections_, 10ms);
    root.pump();
    const std::optional answer = take(root);
    if (!answer) continue;
    if (answer->from == from_nobody)
      give_up({reinterpret_cast<const char*>(answer->bytes.data()), answer->bytes.size()});
    if (std::ranges::equal(answer->bytes, std::as_bytes(std::span(&place_.token, 1)))) return;
    root.close();
  }
  give_up(
      fmt::format("rank {} waited {:g} s for rank 0 to answer at {}", place_.rank, timeout_.count(), place_.address));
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
  for (const Clock::time_point end = deadline();;) {
    std::vector<int> missing;
    for (int rank = 0; rank < place_.size; ++rank) {
      if (gathered_[rank].empty()) missing.push_back(rank);
    }
    if (missing.empty() && std::ranges::none_of(connections_, &tcp::Connection::has_unsent)) break;
    if (!missing.empty() && place_.rank != 0 && has_left_.front() != 0) give_up("rank 0 has left");
    if (Clock::now() > end) give_up_on(missing);
    for (Message& message : receive(10ms)) {
      if (message.from == from_nobody)
        give_up({reinterpret_cast<const char*>(message.bytes.data()), message.bytes.size()});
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

Hub::Clock::time_point Hub::deadline() const { return Clock::now() + std::chrono::ceil<Clock::duration>(timeout_); }

void Hub::give_up_on(const std::vector<int>& ranks) {
  give_up(fmt::format("rank {} waited {:g} s for rank {} to join", place_.rank, timeout_.count(),
                      fmt::join(ranks, " and rank ")));
}

void Hub::give_up(const std::string& reason) {
  for (tcp::Connection& connection : connections_) {
    send(connection, from_nobody, std::as_bytes(std::span(reason)));
    connection.pump();
  }
  fail(ErrorKind::world_failed, "World: {}", reason);
}

}  // namespace tileweft::detail
