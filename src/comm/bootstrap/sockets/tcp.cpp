#include "comm/bootstrap/sockets/tcp.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <memory>
#include <system_error>

#include "runtime/fail.hpp"

namespace tileweft::detail::comm::tcp {
namespace {

constexpr int flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

using Addresses = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

struct HostAndPort {
  std::string host;
  std::string port;
};

HostAndPort parse(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  HostAndPort parts{address.substr(0, colon), address.substr(colon + 1)};
  std::uint16_t port = 0;
  const char* const last = parts.port.data() + parts.port.size();
  const auto [end, status] = std::from_chars(parts.port.data(), last, port);
  if (colon == std::string::npos || colon == 0 || status != std::errc() || end != last)
    fail(ErrorKind::invalid_argument, "World: the root is '{}', but must be HOST:PORT, with a port below 65536",
         address);
  if (parts.host.starts_with('[') && parts.host.ends_with(']'))
    parts.host = parts.host.substr(1, parts.host.size() - 2);
  return parts;
}

/// Returns null if the name is unknown, as it may be until its machine is up.
Addresses resolve(const std::string& host, const std::string& port, int options = 0) {
  addrinfo hints{};
  hints.ai_flags = options;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  return {::getaddrinfo(host.c_str(), port.c_str(), &hints, &found) == 0 ? found : nullptr, ::freeaddrinfo};
}

void set_option(const Descriptor& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// The numeric host of an address if `of_host`, and otherwise its port.
std::string number_in(const sockaddr* address, bool of_host) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6), host.data(),
                host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return of_host ? host.data() : port.data();
}

std::string own_number(const Descriptor& socket, bool of_host) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return number_in(reinterpret_cast<const sockaddr*>(&address), of_host);
}

bool is_picked(std::string_view name, std::string_view wanted) {
  const bool avoids = wanted.starts_with('^');
  wanted.remove_prefix(avoids ? 1 : 0);
  const bool is_exact = wanted.starts_with('=');
  wanted.remove_prefix(is_exact ? 1 : 0);
  while (!wanted.empty()) {
    const std::string_view one = wanted.substr(0, wanted.find(','));
    if (is_exact ? name == one : !one.empty() && name.starts_with(one)) return !avoids;
    wanted.remove_prefix(std::min(one.size() + 1, wanted.size()));
  }
  return avoids;
}

std::vector<std::string> picked_hosts(const ifaddrs* interfaces, std::string_view wanted) {
  std::vector<std::string> hosts;
  for (const sa_family_t family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family || (each->ifa_flags & IFF_UP) == 0) continue;
      const std::string host = number_in(each->ifa_addr, true);
      if (is_picked(each->ifa_name, wanted) && !host.starts_with("fe80:")) hosts.push_back(host);
    }
  }
  return hosts;
}

/// Returns `errno`, or 0 if `listener` has gained a socket.
int listen_also(Listener& listener, const addrinfo& address) {
  Descriptor socket(::socket(address.ai_family, SOCK_STREAM | flags, 0));
  if (!socket.is_open()) return errno;
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.ai_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.get(), address.ai_addr, address.ai_addrlen) != 0 || ::listen(socket.get(), SOMAXCONN) != 0)
    return errno;
  listener.push_back(std::move(socket));
  return 0;
}

}  // namespace

std::vector<std::string> hosts_named(const std::string& host, std::string_view interfaces) {
  std::vector<std::string> hosts;
  const auto add = [&](const std::string& each) {
    if (std::ranges::count(hosts, each) == 0) hosts.push_back(each);
  };
  const Addresses found = resolve(host, "0");
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) add(number_in(each->ai_addr, true));
  const bool means_loopback = resolve(host, "0", AI_NUMERICHOST) ||
                              ::strcasestr(host.c_str(), "localhost") != nullptr || host == "ip6-loopback";
  if (found && !means_loopback && std::ranges::all_of(hosts, is_loopback))
    std::ranges::for_each(own_hosts(interfaces), add);
  return hosts;
}

Listener listen(const std::string& address, std::string_view interfaces) {
  const auto [host, port] = parse(address);
  Listener listener;
  for (const std::string& own : hosts_named(host, interfaces)) {
    const Addresses found = resolve(own, port);
    const int error = found ? listen_also(listener, *found) : 0;
    if (error == 0 || error == EADDRNOTAVAIL || error == EAFNOSUPPORT) continue;
    fail(ErrorKind::world_failed, "World: rank 0 cannot listen at {}: {}; TILEWEFT_ROOT may name another port", address,
         error == EADDRINUSE ? "the rank 0 of another job, or some other program, is there already"
                             : std::generic_category().message(error));
  }
  if (!listener.empty()) return listener;
  fail(ErrorKind::world_failed,
       "World: rank 0 cannot listen at {}, which is not an address of its machine; set TILEWEFT_ROOT there to one that "
       "is",
       address);
}

int port_of(const Listener& listener) { return std::stoi(own_number(listener.front(), false)); }

std::string host_of(const Descriptor& socket) {
  constexpr std::string_view as_ipv6 = "::ffff:";
  const std::string host = own_number(socket, true);
  return host.starts_with(as_ipv6) ? host.substr(as_ipv6.size()) : host;
}

bool is_loopback(std::string_view numeric_host) { return numeric_host.starts_with("127.") || numeric_host == "::1"; }

Descriptor accept(const Listener& listener) {
  for (const Descriptor& each : listener) {
    Descriptor socket(::accept4(each.get(), nullptr, nullptr, flags));
    if (!socket.is_open()) continue;
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    return socket;
  }
  return Descriptor();
}

Descriptor connect(const std::string& address, std::chrono::milliseconds moment) {
  const auto [host, port] = parse(address);
  const Addresses found = resolve(host, port);
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    Descriptor socket(::socket(each->ai_family, SOCK_STREAM | flags, 0));
    if (::connect(socket.get(), each->ai_addr, each->ai_addrlen) != 0 && errno != EINPROGRESS) continue;
    pollfd polled{socket.get(), POLLOUT, 0};
    if (::poll(&polled, 1, static_cast<int>(moment.count())) != 1 || polled.revents != POLLOUT) continue;
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    return socket;
  }
  return Descriptor();
}

std::vector<std::string> own_hosts(std::string_view wanted) {
  ifaddrs* interfaces = nullptr;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(::getifaddrs(&interfaces) == 0 ? interfaces : nullptr,
                                                                 ::freeifaddrs);
  for (const std::string_view rule : {"^docker,lo,virbr", "^lo", "lo"}) {
    if (std::vector hosts = picked_hosts(owner.get(), wanted.empty() ? rule : wanted); !hosts.empty()) return hosts;
  }
  fail(ErrorKind::invalid_argument, "World: no network interface has an address and fits NCCL_SOCKET_IFNAME='{}'",
       wanted);
}

void Connection::send(std::span<const std::byte> bytes) {
  if (is_open()) unsent_.insert(unsent_.end(), bytes.begin(), bytes.end());
}

void Connection::pump() {
  constexpr std::size_t most_held = std::size_t{64} << 20U;
  if (has_unsent()) {
    const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
    if (sent > 0) unsent_.erase(unsent_.begin(), unsent_.begin() + sent);
  }
  std::array<std::byte, 16384> piece;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  while (is_open()) {
    const ssize_t size = ::recv(socket_.get(), piece.data(), piece.size(), 0);
    if (size > 0) received.insert(received.end(), piece.begin(), piece.begin() + size);
    const bool is_quiet = size < 0 && (errno == EAGAIN || errno == EINTR);
    if ((size <= 0 && !is_quiet) || std::max(unsent_.size(), received.size()) > most_held) close();
    if (is_quiet) return;
  }
}

void Connection::end_sending() const { ::shutdown(socket_.get(), SHUT_WR); }

void wait_for_any(std::span<const Connection> connections, std::chrono::milliseconds moment) {
  std::vector<pollfd> polled;
  for (const Connection& each : connections)
    polled.push_back({each.socket().get(), static_cast<short>(each.has_unsent() ? POLLIN | POLLOUT : POLLIN), 0});
  ::poll(polled.data(), polled.size(), static_cast<int>(moment.count()));
}

}  // namespace tileweft::detail::comm::tcp
