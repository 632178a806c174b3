#include "comm/bootstrap/sockets/mesh.hpp"

#include <fmt/ranges.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <set>

#include "comm/bootstrap/sockets/local.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::comm {

using namespace std::chrono_literals;

/// The kind of a message.
enum Mesh::Kind : char {
  challenge = 'c',
  greeting = 'g',
  welcome = 'w',
  data = 'd',
  farewell = 'f',  ///< The sender has waited long enough, and may try again.
  refusal = 'r',   ///< These ranks must not join.
};

namespace {

std::string text_of(const sockets::Received& received) {
  return {reinterpret_cast<const char*>(received.bytes.data()), received.bytes.size()};
}

std::vector<int> to_blame(std::vector<int> missing, const std::set<int>& excused) {
  const auto has_excuse = [&](int peer) { return excused.contains(peer); };
  if (!std::ranges::all_of(missing, has_excuse)) std::erase_if(missing, has_excuse);
  return missing;
}

}  // namespace

// A rank connects to the lower ranks, and accepts the higher ones. Until all are connected, a peer that disconnects may
// still connect again.
Mesh::Mesh(const Token& token, int rank, int size, double timeout_seconds, Claim* claim)
    : rank_(rank), timeout_(timeout_seconds), sockets_(size) {
  const Descriptor listener = sockets::listen(sockets::name_of(token.label(), rank));
  if (!listener.is_open()) give_up(refusal, describe_second_claim(rank));
  std::vector<Stranger> callers;
  std::vector<Stranger> callees(rank);
  std::set<int> excused;
  for (const auto end = std::chrono::steady_clock::now() + timeout_;;) {
    challenge_callers(listener, callers);
    std::erase_if(callers, [&](Stranger& caller) { return answer(token, caller); });

    std::vector<int> missing;
    for (int peer = 0; peer < size; ++peer) {
      if (peer < rank && !sockets_[peer].is_open()) call(token, peer, callees[peer]);
      if (peer != rank && !sockets_[peer].is_open()) missing.push_back(peer);
    }
    if (claim != nullptr && claim->is_contested()) give_up(refusal, describe_second_claim(rank));
    if (missing.empty()) return;
    if (std::chrono::steady_clock::now() > end) give_up_on(to_blame(missing, excused));
    for (const int peer : sockets::poll(sockets_, POLLRDHUP, 1ms)) {
      if (is_excused(std::exchange(sockets_[peer], Descriptor()))) excused.insert(peer);
    }
  }
}

void Mesh::challenge_callers(const Descriptor& listener, std::vector<Stranger>& callers) {
  for (Descriptor caller = sockets::accept(listener); caller.is_open(); caller = sockets::accept(listener)) {
    const std::uint64_t number = random_number();
    sockets::send_value(caller, challenge, number);
    callers.push_back({std::move(caller), number});
  }
}

void Mesh::call(const Token& token, int peer, Stranger& callee) {
  if (!callee.socket.is_open()) callee = {sockets::connect(sockets::name_of(token.label(), peer)), std::nullopt};
  const std::optional received = callee.socket.is_open() ? sockets::receive(callee.socket) : std::nullopt;
  if (!received) return;
  if (const std::optional number = received->value<std::uint64_t>(challenge); number && !callee.expected) {
    const Greeting own = token.greet(*number, rank_, static_cast<int>(sockets_.size()));
    sockets::send_value(callee.socket, greeting, own);
    callee.expected = token.welcome(own);
    return;
  }
  Descriptor socket = std::move(callee.socket);
  if (callee.expected && received->value<std::uint64_t>(welcome) == callee.expected) sockets_[peer] = std::move(socket);
}

bool Mesh::answer(const Token& token, Stranger& caller) {
  const std::optional received = sockets::receive(caller.socket);
  if (!received) return false;
  const std::optional theirs = received->value<Greeting>(greeting);
  if (!theirs || !token.admits(*theirs, caller.expected.value_or(0))) return true;
  sockets::send_value(caller.socket, welcome, token.welcome(*theirs));
  if (theirs->size == std::ssize(sockets_) && theirs->rank > rank_ && theirs->rank < theirs->size) {
    sockets_[theirs->rank] = std::move(caller.socket);
    return true;
  }
  const std::string reason =
      fmt::format("the size is {} on rank {}, but {} on rank {}", theirs->size, theirs->rank, sockets_.size(), rank_);
  sockets::send(caller.socket, refusal, std::as_bytes(std::span(reason)));
  give_up(refusal, reason);
}

bool Mesh::is_excused(const Descriptor& socket) const {
  for (auto next = sockets::receive(socket); next && next->kind != 0; next = sockets::receive(socket)) {
    if (next->kind == refusal) give_up(refusal, text_of(*next));
    if (next->kind == farewell) return true;
  }
  return false;
}

std::vector<Mesh::Message> Mesh::all_gather(std::span<const std::byte> bytes, std::span<const Descriptor> files) {
  std::vector<Message> messages(sockets_.size());
  messages[rank_].bytes.assign(bytes.begin(), bytes.end());
  for (const Descriptor& file : files) messages[rank_].descriptors.emplace_back(::dup(file.get()));
  std::vector<int> missing;
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    if (peer == rank_) continue;
    sockets::send(sockets_[peer], data, bytes, files);
    missing.push_back(peer);
  }

  const auto take = [&](int peer) {
    std::optional<sockets::Received> received = sockets::receive(sockets_[peer]);
    if (!received) return false;
    if (received->kind == farewell || received->kind == refusal) give_up(Kind{received->kind}, text_of(*received));
    if (received->kind != data) give_up(farewell, fmt::format("rank {} has left", peer));
    messages[peer] = {std::move(received->bytes), std::move(received->descriptors)};
    return true;
  };
  for (const auto end = std::chrono::steady_clock::now() + timeout_; std::erase_if(missing, take), !missing.empty();) {
    if (std::chrono::steady_clock::now() > end) give_up_on(missing);
    sockets::poll(std::span(sockets_).subspan(missing.front(), 1), POLLIN, 10ms);
  }
  return messages;
}

std::vector<int> Mesh::poll_departures(std::chrono::milliseconds moment) {
  const std::vector<int> ranks = sockets::poll(sockets_, POLLRDHUP, moment);
  for (const int rank : ranks) sockets_[rank] = Descriptor();
  return ranks;
}

void Mesh::hang_up() const {
  for (const Descriptor& socket : sockets_) ::shutdown(socket.get(), SHUT_RDWR);
}

void Mesh::give_up_on(const std::vector<int>& ranks) const {
  give_up(farewell, fmt::format("rank {} waited {:g} s for rank {} to join", rank_, timeout_.count(),
                                fmt::join(ranks, " and rank ")));
}

void Mesh::give_up(Kind kind, const std::string& reason) const {
  for (const Descriptor& socket : sockets_) {
    if (socket.is_open()) sockets::send(socket, kind, std::as_bytes(std::span(reason)));
  }
  fail(ErrorKind::world_failed, "World: {}", reason);
}

std::unique_ptr<LocalChannel> open_local_channel(std::uint64_t secret, int rank, int size, double timeout_seconds) {
  return std::make_unique<Mesh>(Token(std::to_string(secret)), rank, size, timeout_seconds);
}

AllGatherBytes all_gather_over(LocalChannel& channel) {
  return [&channel](std::span<const std::byte> mine, std::span<std::byte> all) {
    for (std::size_t rank = 0; const LocalChannel::Message& message : channel.all_gather(mine, {})) {
      if (message.bytes.size() != mine.size())
        fail(ErrorKind::world_failed, "World: rank {} runs another version of Tileweft", rank);
      std::ranges::copy(message.bytes, all.subspan(rank++ * mine.size()).begin());
    }
  };
}

}  // namespace tileweft::detail::comm
