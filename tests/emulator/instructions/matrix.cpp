// A row is accessed by the lane that gives its address.

#include "tileweft/detail/ptx/matrix.hpp"

#include "tests/emulator/machine.hpp"

namespace tileweft::detail::ptx {
namespace {

struct LaneMatrices {
  Vector row;
  Pairs pairs;
};

void touch_row(const Vector& row, emulator::Way way, const Site& site) {
  emulator::Thread& thread = emulator::at(site);
  static_cast<void>(thread.block.shared.offset_of(&row));
  thread.touch(&row, sizeof row, way, site);
}

/// Calls `action(word of a row, lane's pair)` for every pair of every lane.
template <class Action>
void match_words(LaneMatrices& own, const Site& site, const Action& action) {
  emulator::warp_wide(site, own, [&](const auto& lanes) {
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix)
        action(lanes[8 * matrix + lane / 4]->row.words[lane % 4], lanes[lane]->pairs[matrix]);
    }
  });
}

}  // namespace

void store_matrices(Vector& row, Pairs pairs, Site site) {
  LaneMatrices own{{}, pairs};
  match_words(own, site, [](std::uint32_t& word, std::uint32_t pair) { word = pair; });
  touch_row(row, emulator::Way::write, site);
  row = own.row;
}

Pairs load_matrices(const Vector& row, Site site) {
  touch_row(row, emulator::Way::read, site);
  LaneMatrices own{row, {}};
  match_words(own, site, [](std::uint32_t word, std::uint32_t& pair) { pair = word; });
  return own.pairs;
}

Pairs load_transposed_matrices(const Vector& row, Site site) {
  touch_row(row, emulator::Way::read, site);
  LaneMatrices own{row, {}};
  emulator::warp_wide(site, own, [](const auto& lanes) {
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t word = lanes[i / 2 * 8 + lane % 4 * 2 + i % 2]->row.words[lane / 8];
        lanes[lane]->pairs[i / 2] |= (word >> (lane / 4 % 2 * 16) & 0xFFFFU) << (i % 2 * 16);
      }
    }
  });
  return own.pairs;
}

}  // namespace tileweft::detail::ptx
