#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "gemm/w4a16/params.hpp"
#include "runtime/device.hpp"

// The ways to run a 4-bit GEMM, and which is quickest. These are pure functions.

namespace tileweft::detail::w4a16 {

/// All that the choice depends on. No size is 0, except perhaps `steps`.
struct W4Shape {
  std::int64_t batches;
  std::int64_t tokens;
  std::int64_t lines;
  std::int64_t steps;
  int weight_tile_bytes;
  int sms;

  friend auto operator<=>(const W4Shape&, const W4Shape&) = default;
};

struct W4Choice {
  W4Form form;
  int places;           ///< The blocks of a full wave: one or two for each SM.
  int sharers;          ///< The blocks that share the tiles of a partial wave by stream-K, or 0 to leave tiles whole.
  bool paired = false;  ///< If true, `places` and `sharers` count clusters of two blocks.

  [[nodiscard]] std::string text() const;
};

Work work_of(const W4Choice& choice, const W4Shape& shape);
/// The workspace for the partial accumulators of shared tiles.
std::size_t partial_bytes(const W4Form& form, const Work& work);

std::vector<W4Choice> w4_choices(const W4Shape& shape, const GpuModel& gpu);
double estimate_microseconds(const W4Choice& choice, const W4Shape& shape, const GpuModel& gpu);

/// Under a limit on SMs, the choice needs no more workspace than the choice for the whole GPU.
W4Choice choose_w4(const W4Shape& shape, const GpuModel& gpu);

}  // namespace tileweft::detail::w4a16
