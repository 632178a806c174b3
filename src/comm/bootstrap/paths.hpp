#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/bootstrap/roster.hpp"

// Decides which ranks map each other's memory, and which are joined by NCCL. See `WorldState` for domains and rails.

namespace tileweft::detail::comm {

/// What a rank knows about its access to another rank's memory.
struct Path {
  enum class Kind : std::uint8_t {
    same_device,
    peer_access,
    unseen_gpu,  ///< This process cannot see the other GPU, so only mapping its memory can tell.
    // The rest rule out a mapping.
    nccl_is_asked_for,
    other_machine,
    no_peer_access,
    mapping_failed,
    stores_are_lost,  ///< The mapping was made, but a store through it did not arrive.
  };

  Kind kind;
  bool has_atomics = false;
  std::array<char, 160> error{};  ///< Why the mapping failed.

  [[nodiscard]] bool may_map() const { return kind <= Kind::unseen_gpu; }
  /// Ends a sentence that begins with the rank's name: "is on another machine than", and then `peers`.
  [[nodiscard]] std::string text(std::string_view peers) const;
  bool operator==(const Path& other) const = default;
};

/// The paths from `own` to every member, as far as they are known without mapping anything.
std::vector<Path> find_paths(const Member& own, std::span<const Member> members);

/// What a rank tells the others about its paths.
struct Reach {
  int begin;  ///< It may map all ranks from `begin` up to `end`, which lie around it.
  int end;
  bool has_atomics;  ///< On its paths to all ranks.
  Path obstacle;     ///< The path to `stranger()`.

  /// The nearest rank that it cannot map, if there is one.
  [[nodiscard]] int stranger() const { return begin > 0 ? begin - 1 : end; }
};

Reach reach_of(int rank, std::span<const Path> paths);

/// The largest size of domains within which all ranks may map each other. `reaches` has every rank's. Throws if that
/// leaves a need for NCCL, which cannot serve these members.
int choose_domain_size(std::span<const Member> members, std::span<const Reach> reaches);

/// Why the world needs NCCL, or nothing if it does not.
std::string why_nccl(std::span<const Member> members, std::span<const Reach> reaches);

}  // namespace tileweft::detail::comm
