#include "planning/stream_k_plan.hpp"

#include <set>

namespace tileweft::detail {
namespace {

/// The steps of a long piece. A short piece is as long as lets its cluster end just before the others.
int long_steps(KCut cut, const PartialWave& wave) {
  const auto [tiles, steps, clusters, store_steps] = wave;
  if (!cut.has_short_piece) return ceil_div(steps, cut.long_pieces);
  const int turns = ceil_div(tiles, clusters - cut.long_pieces * tiles);
  const int short_steps = (steps - cut.long_pieces * turns * store_steps) / (cut.long_pieces * turns + 1);
  return ceil_div(steps - std::max(short_steps, 0), cut.long_pieces);
}

}  // namespace

std::vector<KCut> k_cuts(const PartialWave& wave) {
  const auto [tiles, steps, clusters, store_steps] = wave;
  std::vector<KCut> cuts{{}};
  if (tiles == 0) return cuts;
  const int most = std::min(clusters / tiles, steps / 2);
  for (const int pieces : std::set{2, most / 4, most / 2, most}) {
    const KCut cut{pieces >= 2 && pieces <= most ? ceil_div(steps, ceil_div(steps, pieces)) : 0};
    if (cut.long_pieces > cuts.back().long_pieces) cuts.push_back(cut);
  }
  // Beside many long pieces, a short one gains too little.
  const KCut cut{clusters / tiles, true};
  if (clusters % tiles > 0 && cut.long_pieces <= 4 && cut.long_pieces * long_steps(cut, wave) < steps)
    cuts.push_back(cut);
  return cuts;
}

StreamK plan_stream_k(KCut cut, const PartialWave& wave) {
  if (cut.long_pieces == 0) return {};
  return {.tiles = wave.tiles,
          .pieces = cut.long_pieces + (cut.has_short_piece ? 1 : 0),
          .long_pieces = cut.long_pieces * wave.tiles,
          .piece_steps = Divisor(long_steps(cut, wave))};
}

}  // namespace tileweft::detail
