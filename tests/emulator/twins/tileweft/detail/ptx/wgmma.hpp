#pragma once

#include "tileweft/detail/ptx/kernel.hpp"
#include "tileweft/tensor.hpp"

// Each warp of a warpgroup is modelled on its own, as it completes on its own.

namespace tileweft::emulator {

struct Wgmma {
  int columns;
  DType type;
  detail::Major a_major;
  detail::Major b_major;
  void* sums;
  std::uint64_t a;
  std::uint64_t b;
  bool accumulate;
  const detail::Fragment* fragment = nullptr;  ///< Stands in for `a`.
};

constexpr DType type_of(detail::Half type) { return type == detail::Half::f16 ? DType::f16 : DType::bf16; }

void issue(Wgmma operation, const detail::ptx::Site& site);

}  // namespace tileweft::emulator

namespace tileweft::detail::ptx {

template <int Columns, Half Type, Major AMajor, Major BMajor>
void wgmma(std::array<float, Columns / 2>& sums, std::uint64_t a, std::uint64_t b, bool accumulate,
           Site site = Site::current()) {
  emulator::issue({Columns, emulator::type_of(Type), AMajor, BMajor, sums.data(), a, b, accumulate}, site);
}

template <int Columns, Half Type, Major BMajor>
void wgmma(std::array<float, Columns / 2>& sums, const Fragment& a, std::uint64_t b, bool accumulate,
           Site site = Site::current()) {
  emulator::issue({Columns, emulator::type_of(Type), Major::k, BMajor, sums.data(), 0, b, accumulate, &a}, site);
}

template <int Columns>
void wgmma_tf32(std::array<float, Columns / 2>& sums, std::uint64_t a, std::uint64_t b, Site site = Site::current()) {
  emulator::issue({Columns, DType::f32, Major::k, Major::k, sums.data(), a, b, true}, site);
}

template <int Columns>
void wgmma_i8(std::array<std::int32_t, Columns / 2>& sums, std::uint64_t a, std::uint64_t b,
              Site site = Site::current()) {
  emulator::issue({Columns, DType::i8, Major::k, Major::k, sums.data(), a, b, true}, site);
}

void wgmma_fence(Site site = Site::current());
void wgmma_commit(Site site = Site::current());
void wgmma_wait(int pending, const Site& site);

template <int Pending>
void wgmma_wait(Site site = Site::current()) {
  wgmma_wait(Pending, site);
}

template <class Word, std::size_t Count>
void pin(std::array<Word, Count>& /*registers*/) {}

}  // namespace tileweft::detail::ptx
