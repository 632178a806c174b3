#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

using Pairs = std::array<std::uint32_t, 4>;

/// Each lane's word of each matrix. The lane accesses them itself, so that a write needs that lane's own proxy fence.
inline std::array<std::uint32_t*, 4> matrix_words(const Vector& row, const Site& site) {
  static_cast<void>(shared_address(&row));
  std::pair<Vector*, std::array<std::uint32_t*, 4>> operand{const_cast<Vector*>(&row), {}};
  emulator::warp_wide(site, operand, [](const auto& lanes) {
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        lanes[lane]->second[matrix] = &lanes[8 * matrix + lane / 4]->first->words[lane % 4];
      }
    }
  });
  return operand.second;
}

inline void store_matrices(Vector& row, const Pairs& pairs, Site site = Site::current()) {
  for (int matrix = 0; std::uint32_t* word : matrix_words(row, site)) *word = pairs[matrix++];
}

inline Pairs load_matrices(const Vector& row, Site site = Site::current()) {
  const auto words = matrix_words(row, site);
  return {*words[0], *words[1], *words[2], *words[3]};
}

inline Pairs load_transposed_matrices(const Vector& row, Site site = Site::current()) {
  static_cast<void>(shared_address(&row));
  std::pair<Vector, Pairs> operand{row, {}};
  emulator::warp_wide(site, operand, [](const auto& lanes) {
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t word = lanes[i / 2 * 8 + lane % 4 * 2 + i % 2]->first.words[lane / 8];
        lanes[lane]->second[i / 2] |= (word >> (lane / 4 % 2 * 16) & 0xFFFFU) << (i % 2 * 16);
      }
    }
  });
  return operand.second;
}

}  // namespace tileweft::detail::ptx
