#pragma once

#include <compare>
#include <string>
#include <vector>

#include "kernels/scheduler/schedule.hpp"
#include "runtime/device.hpp"
#include "runtime/matrix.hpp"

// The ways to run a weight gradient, and which is quickest. These are pure functions.

namespace tileweft::detail::conv {

/// All that the choice depends on.
struct WgradShape {
  int bundles;
  int filters;  ///< `filters` x `weights` is the size of a bundle's product.
  int weights;
  int steps;
  bool is_plain;  ///< Whether dw is a matrix of that size, with contiguous rows.
  std::int64_t input_bytes;
  std::int64_t slices;  ///< The split of K that the caller asks for, or 0 to choose.
  int sms;
  Tier tier = Tier::sm90;

  friend auto operator<=>(const WgradShape&, const WgradShape&) = default;
};

struct WgradChoice {
  Tiling tiling;
  bool swapped;  ///< Whether the filters are a tile's columns.
  int slices;
  bool in_step = false;  ///< As in a dense `GemmChoice`.

  [[nodiscard]] std::string text() const;
};

Schedule schedule_of(const WgradChoice& choice, const WgradShape& shape);
/// The partial sums of all slices, not yet placed. A single slice has none.
Matrix partials_of(const WgradChoice& choice, const WgradShape& shape);

std::vector<WgradChoice> wgrad_choices(const WgradShape& shape, const GpuModel& gpu);
double estimate_microseconds(const WgradChoice& choice, const WgradShape& shape, const GpuModel& gpu);

/// On fewer SMs than the GPU has, it needs no more workspace than on all.
WgradChoice choose_wgrad(const WgradShape& shape, const GpuModel& gpu);

}  // namespace tileweft::detail::conv
