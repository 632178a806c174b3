#include "tileweft/detail/ptx/mma.hpp"

#include "runtime/numbers.hpp"
#include "tests/emulator/machine.hpp"

namespace tileweft::detail::ptx {
namespace {

using Pair = std::array<std::uint32_t, 2>;

float widen(Half type, std::uint32_t word, int place) {
  const auto bits = static_cast<std::uint16_t>(word >> (place * 16));
  return type == Half::f16 ? from_f16(bits) : from_bf16(bits);
}

/// K is 8 words, of `Count` elements each. `element(word, place)` reads one.
template <int Count, class Sum, class Element>
void multiply(Sum* sums, const Fragment& a, Pair b, const Site& site, const Element& element) {
  struct Operands {
    Sum* sums;
    Fragment a;
    Pair b;
  } own{sums, a, b};
  emulator::warp_wide(site, own, [&](const auto& lanes) {
    std::array<std::array<Sum, 8>, 16> product{};
    for (int k = 0; k < 8 * Count; ++k) {
      const int word = k / Count;
      std::array<Sum, 8> right{};
      for (int column = 0; column < 8; ++column)
        right[column] = element(lanes[4 * column + word % 4]->b[word / 4], k % Count);
      for (int row = 0; row < 16; ++row) {
        const Sum left = element(lanes[4 * (row % 8) + word % 4]->a[word / 4 * 2 + row / 8], k % Count);
        for (int column = 0; column < 8; ++column) product[row][column] += left * right[column];
      }
    }
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 4; ++i) lanes[lane]->sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  });
}

}  // namespace

void mma(Half type, float* sums, const Fragment& a, Pair b, const Site& site) {
  multiply<2>(sums, a, b, site, [type](std::uint32_t word, int place) { return widen(type, word, place); });
}

void mma_tf32(float* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom, Site site) {
  multiply<1>(sums, a, {top, bottom}, site,
              [](std::uint32_t word, int /*place*/) { return std::bit_cast<float>(word & ~0x1FFFU); });
}

void mma_i8(std::int32_t* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom, Site site) {
  multiply<4>(sums, a, {top, bottom}, site,
              [](std::uint32_t word, int place) { return static_cast<std::int32_t>(word << (24 - 8 * place)) >> 24; });
}

// NOLINTNEXTLINE(readability-non-const-parameter): the last lane to come writes them.
void mma_in_quarters(float* sums, Pair a, Pair b, Site site) {
  struct Operands {
    float* sums;
    Pair a;
    Pair b;
  } own{sums, a, b};
  emulator::warp_wide(site, own, [](const auto& lanes) {
    for (int lane = 0; lane < warp_size; ++lane) {
      const auto holder = [&](int line) { return lanes[(lane & 12) + line % 4 + line / 4 * 16]; };
      for (int i = 0; i < 8; ++i) {
        const Pair& row = holder((lane & 1) + (i & 2) + lane / 16 * 4)->a;
        const Pair& column = holder((i & 4) + (lane & 2) + (i & 1))->b;
        for (int k = 0; k < 4; ++k)
          lanes[lane]->sums[i] += widen(Half::f16, row[k / 2], k % 2) * widen(Half::f16, column[k / 2], k % 2);
      }
    }
  });
}

}  // namespace tileweft::detail::ptx
