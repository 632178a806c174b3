#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "gemm/w4a16/params.hpp"
#include "planning/stream_k_plan.hpp"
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
  int places;  ///< The clusters of a full wave. Single blocks may be two for each SM.
  KCut cut = {};
  bool paired = false;
  int splits = 1;
  bool is_gemv = false;  ///< If true, the GEMV kernel runs on `places` SMs, and the other members mean nothing.

  [[nodiscard]] std::string text() const;
};

/// `choice` must not be the GEMV.
Work work_of(const W4Choice& choice, const W4Shape& shape);
/// The workspace for the partial accumulators of shared tiles.
std::size_t partial_bytes(const W4Choice& choice, const W4Shape& shape);

std::vector<W4Choice> w4_choices(const W4Shape& shape, const GpuModel& gpu);
double estimate_microseconds(const W4Choice& choice, const W4Shape& shape, const GpuModel& gpu);

/// Under a limit on SMs, the choice needs no more workspace than the choice for the whole GPU.
W4Choice choose_w4(const W4Shape& shape, const GpuModel& gpu);

}  // namespace tileweft::detail::w4a16
