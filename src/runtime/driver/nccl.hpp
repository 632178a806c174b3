#pragma once

#include <array>
#include <memory>
#include <span>

#include "runtime/driver/driver.hpp"

// The part of the driver that reaches NCCL, which only ever moves bytes for us.

namespace tileweft::detail::driver {

/// What one rank makes, and all need, to open a communicator.
using NcclId = std::array<char, 128>;

/// Such as 22809 for 2.28.9. Throws if NCCL cannot be loaded.
int nccl_version();
/// One of its functions, for the benchmarks that time NCCL's own collectives. Throws if it has none.
void* find_in_nccl(const char* name);
NcclId make_nccl_id();

/// A send or a receive. The transfers between two ranks are matched in order, and must agree in size.
struct Transfer {
  enum class Way : std::uint8_t { send, receive };

  Way way;
  int peer;
  std::span<std::byte> bytes;
};

class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Aborts any pending transfers.
  virtual ~Communicator() = default;

  /// Enqueues transfers, which proceed together. The first with each peer waits for that peer.
  virtual void exchange(std::span<const Transfer> transfers, Stream stream) = 0;
  [[nodiscard]] virtual bool has_failed() = 0;
  /// Any thread may call this. Every transfer, now or later, ends at once and may be incomplete.
  virtual void abort() = 0;
};

/// Waits for the other ranks, with no deadline.
std::unique_ptr<Communicator> open_communicator(int gpu, const NcclId& id, int rank, int size);

}  // namespace tileweft::detail::driver
