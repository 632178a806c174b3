#include "tileweft/detail/ptx/mma.hpp"

#include "runtime/numbers.hpp"

namespace tileweft::detail::ptx {

// NOLINTNEXTLINE(readability-non-const-parameter): the last lane to come writes them.
void mma(Half type, float* sums, const Fragment& a, std::array<std::uint32_t, 2> b, const Site& site) {
  struct Operands {
    float* sums;
    Fragment a;
    std::array<std::uint32_t, 2> b;
  } own{sums, a, b};
  emulator::warp_wide(site, own, [type](const auto& lanes) {
    const auto widen = [type](std::uint32_t pair, int k) {
      const auto bits = static_cast<std::uint16_t>(pair >> (k % 2 * 16));
      return type == Half::f16 ? from_f16(bits) : from_bf16(bits);
    };
    std::array<std::array<float, 8>, 16> product{};
    for (int k = 0; k < 16; ++k) {
      std::array<float, 8> right{};
      for (int column = 0; column < 8; ++column) right[column] = widen(lanes[4 * column + k % 8 / 2]->b[k / 8], k);
      for (int row = 0; row < 16; ++row) {
        const float left = widen(lanes[4 * (row % 8) + k % 8 / 2]->a[k / 8 * 2 + row / 8], k);
        for (int column = 0; column < 8; ++column) product[row][column] += left * right[column];
      }
    }
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 4; ++i) lanes[lane]->sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  });
}

}  // namespace tileweft::detail::ptx
