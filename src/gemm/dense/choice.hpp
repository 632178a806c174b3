#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/mainloop/params.hpp"
#include "planning/stream_k_plan.hpp"
#include "runtime/device.hpp"

// Which kernel runs a dense GEMM, and how it is cut up. These are pure functions.

namespace tileweft::detail::dense {

/// All that the choice depends on.
struct GemmShape {
  std::int64_t batches;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;  ///< In 16-bit elements.
  Major a;
  Major b;
  bool d_is_column_major;
  int sms;  ///< How many SMs the GEMM may use.
  bool is_16_bit = true;

  /// The same product, as d^T = b * a^T.
  [[nodiscard]] GemmShape transposed() const { return {batches, n, m, k, b, a, !d_is_column_major, sms, is_16_bit}; }
  friend auto operator<=>(const GemmShape&, const GemmShape&) = default;
};

enum class KernelKind : std::uint8_t { dense, ping_pong, split, stream_k };

std::string_view kernel_prefix(KernelKind kind);

struct GemmChoice {
  KernelKind kind;
  bool transposed;  ///< Whether b gives the tile its rows.
  Tiling tiling;
  /// Whether the kernel does without PDL, and so starts on an idle GPU. After another of our kernels, that costs
  /// a microsecond or two. But it is then known which clusters share a GPC, so each GPC asks L2 for fewer different
  /// lines.
  bool in_step = false;
  KCut cut = {};  ///< For the stream-K kernel.

  [[nodiscard]] std::string text() const;
};

/// Every way in which the compiled kernels can run this shape.
std::vector<GemmChoice> gemm_choices(const GemmShape& shape, const GpuModel& gpu);

/// How many clusters of this tiling can run at once.
int resident_clusters(const Tiling& tiling, const GemmShape& shape, const GpuModel& gpu);

Schedule schedule_of(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu);

/// The workspace that holds a `StreamKEpilogue`'s accumulators.
std::size_t partial_bytes(const Schedule& schedule);

/// No choice for this shape needs more than this, under any limit on SMs.
std::size_t most_partial_bytes(GemmShape shape, const GpuModel& gpu);

/// The cost model. It is meant for ranking choices, and is only a rough guide to their times.
double estimate_microseconds(const GemmChoice& choice, const GemmShape& shape, const GpuModel& gpu);

/// The choice with the least estimate.
GemmChoice choose_gemm(const GemmShape& shape, const GpuModel& gpu);

}  // namespace tileweft::detail::dense
