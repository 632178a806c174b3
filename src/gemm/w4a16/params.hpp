#pragma once

#include <array>
#include <span>
#include <string>

#include "gemm/w4a16/work.hpp"
#include "kernels/loader/prefetch_params.hpp"
#include "quant/packing/weight_tile.hpp"
#include "runtime/activation.hpp"
#include "runtime/driver/tier.hpp"
#include "runtime/output.hpp"

// What the host and the 4-bit kernels agree on.

namespace tileweft::detail::w4a16 {

/// What a kernel is compiled for, besides its element type: a tile of `outputs` by `tokens`.
struct W4Form {
  static constexpr int most_stages = 12;

  int tokens;
  Tier tier = Tier::sm90;
  /// 128 is one line of weight tiles. 192 is a line and a half, for which a block loads two lines.
  int outputs = quant::WeightTile::outputs;

  /// The consumer warps, which each take a warp tile.
  [[nodiscard]] constexpr int warps() const { return outputs / quant::WeightTile::warp_tile_outputs; }
  [[nodiscard]] constexpr int loaded_lines() const { return ceil_div(outputs, quant::WeightTile::outputs); }
  /// The tiles that cover so many lines.
  [[nodiscard]] constexpr std::int64_t tiles_across(std::int64_t lines) const {
    return ceil_div(lines * quant::WeightTile::outputs, outputs);
  }
  [[nodiscard]] constexpr Capabilities capabilities() const { return capabilities_of(tier); }
  /// With 2, a launch either puts two blocks on each SM, or leaves room for a block of the next kernel, which starts
  /// early by PDL.
  [[nodiscard]] constexpr int blocks_per_sm() const { return tokens <= (capabilities().has_wgmma ? 64 : 8) ? 2 : 1; }
  /// Whether two blocks may form a cluster and multicast x. With this many tokens, x is most of what a block loads.
  [[nodiscard]] constexpr bool may_pair() const { return capabilities().has_clusters && tokens >= 128; }

  /// See `Stagger`. Only a tile with a long epilogue gains.
  [[nodiscard]] constexpr int lag() const { return tokens * outputs > 128 * 128 ? 2 : 0; }

  /// Of a Hopper SM's 228 KiB of shared memory, each block leaves 1 KiB to the system and 1 KiB to barriers.
  [[nodiscard]] constexpr int ring_bytes() const {
    return capabilities().has_wgmma ? (228 / blocks_per_sm() - 2) * 1024 : capabilities().shared_bytes - 1024;
  }
  [[nodiscard]] constexpr int x_bytes() const { return tokens * quant::WeightTile::depth * 2; }
  [[nodiscard]] constexpr int stages(const quant::WeightTile& weight_tile) const {
    return std::min(ring_bytes() / (x_bytes() + loaded_lines() * weight_tile.bytes()), int{most_stages});
  }

  /// Such as w4a16_sm90_128x16_bf16. The `alone` variant is the same code, but asks for too much shared memory for two
  /// blocks to share an SM.
  [[nodiscard]] std::string kernel(Half type, bool alone = false) const {
    return "w4a16_" + std::string(name_of(tier)) + "_" + std::to_string(outputs) + "x" + std::to_string(tokens) +
           (type == Half::f16 ? "_f16" : "_bf16") +
           (alone && capabilities().has_pdl && blocks_per_sm() > 1 ? "_alone" : "");
  }
};

inline constexpr auto w4_forms = [] {
  constexpr std::array plain{8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256};
  constexpr std::array tall{96, 128, 160, 192};
  std::array<W4Form, plain.size() + tall.size()> forms{};
  auto* next = forms.begin();
  for (const int tokens : plain) *next++ = {.tokens = tokens};
  for (const int tokens : tall) *next++ = {.tokens = tokens, .outputs = Hopper::tall_rows};
  return forms;
}();
inline constexpr std::array<W4Form, 4> portable_w4_forms{
    {{16, Tier::sm80}, {32, Tier::sm80}, {64, Tier::sm80}, {128, Tier::sm80}}};
/// Volta's tiles are narrow because its accumulators take four times the registers.
inline constexpr std::array<W4Form, 2> volta_w4_forms{{{8, Tier::sm70}, {32, Tier::sm70}}};

constexpr std::span<const W4Form> w4_forms_of(Tier tier) {
  if (capabilities_of(tier).has_wgmma) return w4_forms;
  return capabilities_of(tier).has_async_copy ? std::span<const W4Form>(portable_w4_forms) : volta_w4_forms;
}

/// The packed weight. A *line* of weight tiles is 128 outputs through all of K.
struct WeightTileParams {
  const std::byte* data;
  quant::WeightTile weight_tile;
  int weight_tile_bytes;
  int lines;        ///< In one batch.
  int batch_lines;  ///< The lines from one batch's weight to the next, or 0 if all batches share one weight.
  /// If each weight tile is read once, its loads are marked not to displace other data in L2, which gains 3%.
  bool read_once;
  bool read_early;  ///< Whether the weights may be read before the previous kernel has ended: see early_read.hpp.
};

struct W4Params {
  static constexpr int weight_lines = 256;  ///< The most cache lines that are prefetched of a line of weight tiles.
  static constexpr int x_lines = 4;

  TensorMap x;
  PrefetchParams weight_prefetch = {};
  PrefetchParams x_prefetch = {};
  int x_batch_step;
  WeightTileParams weight;
  int stages;
  Work work;
  Vector* partials;  ///< Accumulators for each side of each piece of the shared tiles. Two pieces share theirs.
  int* counters;     ///< One for each warp tile of each side of each shared tile.
  float alpha;
  Activate function;
  bool is_gated;
  Output output;
};

}  // namespace tileweft::detail::w4a16
