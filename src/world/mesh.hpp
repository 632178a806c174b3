#pragma once

#include <chrono>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/descriptor.hpp"
#include "tileweft/world.hpp"

namespace tileweft::detail {

/// A socket from each rank to each other, on one machine. The sockets' names are abstract, so that nothing is left
/// behind however a process ends, and each end checks that the other is the same user's.
class Mesh {
 public:
  /// Waits for the other ranks that give this name. Every wait throws after the timeout, naming who is missing.
  Mesh(std::string_view name, int rank, int size, double timeout_seconds);

  struct Message {
    std::vector<std::byte> bytes;
    std::vector<Descriptor> descriptors;
  };

  /// Gives every rank's message, this one's too. It may have a few KiB, and a few descriptors.
  std::vector<Message> all_gather(std::span<const std::byte> bytes, std::span<const Descriptor> descriptors = {});

  /// Waits a moment. Returns the ranks whose end has closed since the last call.
  std::vector<int> poll_departures(std::chrono::milliseconds moment);
  /// Closes this rank's ends, though a forked process may share them.
  void hang_up() const;

 private:
  using Clock = std::chrono::steady_clock;

  /// Returns the ranks that are missing still.
  std::vector<int> call_missing(std::string_view name);
  void answer(Descriptor socket);
  [[nodiscard]] Clock::time_point deadline() const;
  [[noreturn]] void give_up_on(const std::vector<int>& ranks) const;
  /// Tells the others why, so that they do not blame this rank.
  [[noreturn]] void give_up(const std::string& reason) const;

  int rank_;
  std::chrono::duration<double> timeout_;
  std::vector<Descriptor> sockets_;  ///< By rank.
};

/// Good for as long as `mesh` stays where it is.
AllGatherBytes all_gather_over(Mesh& mesh);

}  // namespace tileweft::detail
