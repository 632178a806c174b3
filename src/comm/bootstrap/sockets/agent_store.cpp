// As much of the protocol of PyTorch's TCPStore as one request needs, so that programs without PyTorch can use it too.

#include "comm/bootstrap/sockets/agent_store.hpp"

#include <fmt/format.h>

#include <map>
#include <mutex>
#include <thread>

#include "comm/bootstrap/sockets/tcp.hpp"
#include "comm/bootstrap/token.hpp"

namespace tileweft::detail::comm {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

enum class Query : std::uint8_t { validate = 0, compare_and_set = 2 };
constexpr std::uint32_t magic_number = 0x3C85F7CE;

/// Stores `value` unless `key` already has one. Returns the key's value afterwards, which must have the same length.
std::optional<std::string> set_if_unset(const std::string& address, std::string_view key, std::string_view value) {
  // The store started before the ranks did, so only a transient fault is worth retrying.
  tcp::Connection store;
  for (int attempt = 0; attempt < 3 && !store.is_open(); ++attempt) {
    std::this_thread::sleep_for(attempt * 300ms);
    store = tcp::Connection(tcp::connect(address, 10s));
  }
  store.send_value(Query::validate);
  store.send_value(magic_number);
  store.send_value(Query::compare_and_set);
  for (const std::string_view text : {key, std::string_view(), value}) {
    store.send_value(std::uint64_t{text.size()});
    store.send(std::as_bytes(std::span(text)));
  }
  const std::size_t answer_bytes = sizeof(std::uint64_t) + value.size();
  for (const auto end = Clock::now() + 30s; store.received.size() < answer_bytes; store.pump()) {
    if (!store.is_open() || Clock::now() > end) return std::nullopt;
    tcp::wait_for_any(std::span(&store, 1), 100ms);
  }
  if (store.take<std::uint64_t>() != value.size()) return std::nullopt;
  return std::string(reinterpret_cast<const char*>(store.received.data()), value.size());
}

}  // namespace

std::optional<std::string> name_from_agent_store(const std::string& address) {
  // By the time of a process's next world, the store at that address may be another job's.
  static std::map<std::string, std::optional<std::string>> names;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::optional<std::string>& name = names[address];
  if (!name)
    name = set_if_unset(address, "/tileweft/job", fmt::format("{:016x}{:016x}", random_number(), random_number()));
  return name;
}

}  // namespace tileweft::detail::comm
