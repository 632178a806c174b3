#include "world/mesh.hpp"

#include <fmt/ranges.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "runtime/fail.hpp"
#include "world/signature.hpp"
#include "world/sockets.hpp"

namespace tileweft::detail {
namespace {

using namespace std::chrono_literals;

// The kinds of message.
constexpr char greeting = 'g';
constexpr char data = 'd';
constexpr char farewell = 'f';

std::string socket_name(std::string_view name, int rank) {
  return fmt::format("tileweft/{}/{:016x}/{}", ::geteuid(), signature_of(name), rank);
}

/// Of a socket whose other end has closed.
bool has_said_farewell(const Descriptor& socket) {
  for (auto next = sockets::receive(socket); next && next->kind != 0; next = sockets::receive(socket)) {
    if (next->kind == farewell) return true;
  }
  return false;
}

}  // namespace

// A rank calls those below it, and answers those above. Until it has all, one that closes may yet call again.
Mesh::Mesh(std::string_view name, int rank, int size, double timeout_seconds)
    : rank_(rank), timeout_(timeout_seconds), sockets_(size) {
  const Descriptor listener = sockets::listen(socket_name(name, rank));
  if (!listener.is_open())
    fail(ErrorKind::invalid_argument, "World: another process is already rank {} of '{}'", rank, name);
  std::vector<Descriptor> callers;
  std::set<int> excused;
  for (const Clock::time_point end = deadline();;) {
    for (Descriptor caller = sockets::accept(listener); caller.is_open(); caller = sockets::accept(listener))
      callers.push_back(std::move(caller));
    for (const int place : sockets::poll(callers, POLLIN, 0ms)) answer(std::move(callers[place]));

    std::vector<int> missing = call_missing(name);
    if (missing.empty()) return;
    if (Clock::now() > end) {
      const auto is_excused = [&](int peer) { return excused.contains(peer); };
      if (!std::ranges::all_of(missing, is_excused)) std::erase_if(missing, is_excused);
      give_up_on(missing);
    }
    for (const int peer : sockets::poll(sockets_, POLLRDHUP, 2ms)) {
      if (has_said_farewell(std::exchange(sockets_[peer], Descriptor()))) excused.insert(peer);
    }
  }
}

std::vector<int> Mesh::call_missing(std::string_view name) {
  const std::array own{rank_, static_cast<int>(sockets_.size())};
  std::vector<int> missing;
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    Descriptor& socket = sockets_[peer];
    if (peer == rank_ || socket.is_open()) continue;
    if (peer < rank_) socket = sockets::connect(socket_name(name, peer));
    socket.is_open() ? sockets::send(socket, greeting, std::as_bytes(std::span(own))) : missing.push_back(peer);
  }
  return missing;
}

void Mesh::answer(Descriptor socket) {
  const std::optional<sockets::Received> received = sockets::receive(socket);
  std::array<int, 2> theirs{};
  if (!received || received->kind != greeting || received->bytes.size() != sizeof theirs) return;
  std::memcpy(theirs.data(), received->bytes.data(), sizeof theirs);
  const auto [peer, size] = theirs;
  if (size == std::ssize(sockets_) && peer > rank_ && peer < size) {
    sockets_[peer] = std::move(socket);
    return;
  }
  const std::string reason =
      fmt::format("the size is {} on rank {}, but {} on rank {}", size, peer, sockets_.size(), rank_);
  sockets::send(socket, farewell, std::as_bytes(std::span(reason)));
  give_up(reason);
}

std::vector<Mesh::Message> Mesh::all_gather(std::span<const std::byte> bytes, std::span<const Descriptor> descriptors) {
  std::vector<Message> messages(sockets_.size());
  messages[rank_].bytes.assign(bytes.begin(), bytes.end());
  for (const Descriptor& descriptor : descriptors) messages[rank_].descriptors.emplace_back(::dup(descriptor.get()));
  std::vector<int> missing;
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    if (peer == rank_) continue;
    sockets::send(sockets_[peer], data, bytes, descriptors);
    missing.push_back(peer);
  }

  const auto take = [&](int peer) {
    std::optional<sockets::Received> received = sockets::receive(sockets_[peer]);
    if (!received) return false;
    if (received->kind == farewell)
      give_up({reinterpret_cast<const char*>(received->bytes.data()), received->bytes.size()});
    if (received->kind != data) give_up(fmt::format("rank {} has left", peer));
    messages[peer] = {std::move(received->bytes), std::move(received->descriptors)};
    return true;
  };
  for (const Clock::time_point end = deadline(); std::erase_if(missing, take), !missing.empty();) {
    if (Clock::now() > end) give_up_on(missing);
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

Mesh::Clock::time_point Mesh::deadline() const { return Clock::now() + std::chrono::ceil<Clock::duration>(timeout_); }

void Mesh::give_up_on(const std::vector<int>& ranks) const {
  give_up(fmt::format("rank {} waited {:g} s for rank {} to join", rank_, timeout_.count(),
                      fmt::join(ranks, " and rank ")));
}

void Mesh::give_up(const std::string& reason) const {
  for (const Descriptor& socket : sockets_) {
    if (socket.is_open()) sockets::send(socket, farewell, std::as_bytes(std::span(reason)));
  }
  fail(ErrorKind::world_failed, "World: {}", reason);
}

AllGatherBytes all_gather_over(Mesh& mesh) {
  return [&mesh](std::span<const std::byte> mine, std::span<std::byte> all) {
    for (std::size_t rank = 0; const Mesh::Message& message : mesh.all_gather(mine)) {
      if (message.bytes.size() != mine.size())
        fail(ErrorKind::world_failed, "World: rank {} runs another version of Tileweft", rank);
      std::ranges::copy(message.bytes, all.subspan(rank++ * mine.size()).begin());
    }
  };
}

}  // namespace tileweft::detail
