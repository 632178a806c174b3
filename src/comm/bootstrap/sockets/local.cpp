#include "comm/bootstrap/sockets/local.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <system_error>

#include "runtime/fail.hpp"

namespace tileweft::detail::comm::sockets {
namespace {

constexpr std::size_t most_bytes = 16384;
constexpr std::size_t most_descriptors = 4;
constexpr int flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

[[noreturn]] void cannot(std::string_view action) {
  const std::string reason = std::generic_category().message(errno);
  fail(ErrorKind::world_failed, "World: cannot {}: {}", action, reason);
}

Descriptor open_socket() {
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | flags, 0));
  if (!socket.is_open()) cannot("open a socket");
  return socket;
}

/// Calls `bind` or `connect`. A name that starts with a zero is abstract.
template <class Function>
bool with_address(Function function, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return function(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                  offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

std::optional<ucred> peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? std::optional(peer) : std::nullopt;
}

bool is_same_user(const Descriptor& socket) {
  const std::optional peer = peer_of(socket);
  return peer && peer->uid == ::geteuid();
}

/// A message's header, which points into itself.
struct Envelope {
  Envelope(char kind, std::span<std::byte> bytes)
      : kind(kind), pieces{{{&this->kind, 1}, {bytes.data(), bytes.size()}}} {
    header.msg_iov = pieces.data();
    header.msg_iovlen = pieces.size();
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  char kind;
  std::array<iovec, 2> pieces;
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(most_descriptors * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

std::string name_of(std::uint64_t job_label, int rank) {
  return fmt::format("tileweft/{}/{:016x}/{}", ::geteuid(), job_label, rank);
}

Descriptor listen(const std::string& name) {
  Descriptor socket = open_socket();
  if (with_address(::bind, socket, name) && ::listen(socket.get(), SOMAXCONN) == 0) return socket;
  if (errno != EADDRINUSE) cannot("listen for the other ranks");
  return Descriptor();
}

Descriptor accept(const Descriptor& listener) {
  Descriptor socket(::accept4(listener.get(), nullptr, nullptr, flags));
  if (!socket.is_open() && (errno == EMFILE || errno == ENFILE)) cannot("accept another rank");
  return socket.is_open() && is_same_user(socket) ? std::move(socket) : Descriptor();
}

Descriptor connect(const std::string& name) {
  Descriptor socket = open_socket();
  if (!with_address(::connect, socket, name)) return Descriptor();
  if (!is_same_user(socket)) fail(ErrorKind::world_failed, "World: another user holds the meeting point {}", name);
  return socket;
}

pid_t process_at(const Descriptor& socket) { return peer_of(socket).value_or(ucred{}).pid; }

void send(const Descriptor& socket, char kind, std::span<const std::byte> bytes,
          std::span<const Descriptor> descriptors) {
  if (bytes.size() > most_bytes || descriptors.size() > most_descriptors)
    fail(ErrorKind::invalid_argument, "World: a message of {} bytes is too long", bytes.size());
  Envelope envelope(kind, {const_cast<std::byte*>(bytes.data()), bytes.size()});
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  *rights = {};
  rights->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  for (std::size_t i = 0; i < descriptors.size(); ++i) {
    const int number = descriptors[i].get();
    std::memcpy(CMSG_DATA(rights) + i * sizeof number, &number, sizeof number);
  }
  envelope.header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size() * sizeof(int));
  if (::sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) < 0 && errno != EPIPE && errno != ECONNRESET)
    cannot("send to another rank");
}

std::optional<Received> receive(const Descriptor& socket) {
  Received received;
  received.bytes.resize(most_bytes);
  Envelope envelope(0, received.bytes);
  ssize_t size = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  // A peer that closes with unread messages first shows as an error, ahead of the messages that it sent.
  if (size < 0 && errno == ECONNRESET) size = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  if (size <= 0) return Received{};
  received.kind = envelope.kind;
  received.bytes.resize(size - 1);
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
      received.descriptors.emplace_back(number);
    }
  }
  return received;
}

std::vector<int> poll(std::span<const Descriptor> sockets, short events, std::chrono::milliseconds moment) {
  std::vector<pollfd> polled;
  for (const Descriptor& socket : sockets) polled.push_back({socket.get(), events, 0});
  ::poll(polled.data(), polled.size(), static_cast<int>(moment.count()));
  std::vector<int> places;
  for (int place = 0; place < std::ssize(polled); ++place) {
    if (polled[place].revents != 0) places.push_back(place);
  }
  return places;
}

}  // namespace tileweft::detail::comm::sockets
