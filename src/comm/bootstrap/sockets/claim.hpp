#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "comm/bootstrap/meeting.hpp"
#include "comm/bootstrap/token.hpp"

namespace tileweft::detail::comm {

/// This process's lock on one rank of a job, on this machine. If a second process claims that rank, nobody can say
/// which of the two belongs to the job, so both get an error.
class Claim {
 public:
  enum class Holder : std::uint8_t {
    caller,  ///< Any other claim is a second one.
    family,  ///< This process and its descendants may claim the rank again, for more worlds.
  };

  /// Throws if the rank has a holder already.
  Claim(const Token& token, int rank, Holder holder);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  /// Whether a second claim has been made by now.
  [[nodiscard]] bool is_contested();
  /// Starts a thread that polls `is_contested` in the caller's place, and calls `tell` when it becomes true.
  void watch(std::function<void()> tell);

 private:
  Token token_;
  int rank_;
  Descriptor listener_;  ///< Not open if the family already holds the rank, or its holder has exited.
  std::vector<Descriptor> callers_;
  bool is_contested_ = false;
  std::jthread thread_;
};

}  // namespace tileweft::detail::comm
