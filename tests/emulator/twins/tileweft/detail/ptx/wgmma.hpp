#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Each warp of a warpgroup is modelled on its own, as it completes on its own.

namespace tileweft::emulator {

struct Wgmma {
  int columns;
  detail::Half type;
  detail::Major a_major;
  detail::Major b_major;
  float* sums;
  std::uint64_t a;
  std::uint64_t b;
  bool accumulate;
  const detail::Fragment* fragment = nullptr;  ///< Stands in for `a`.
};

void issue(Wgmma operation, const Site& site);
void retire(TensorCore& core, int pending);

}  // namespace tileweft::emulator

namespace tileweft::detail::ptx {

template <int Columns, Half Type, Major AMajor, Major BMajor>
void wgmma(std::array<float, Columns / 2>& sums, std::uint64_t a, std::uint64_t b, bool accumulate,
           Site site = Site::current()) {
  emulator::issue({Columns, Type, AMajor, BMajor, sums.data(), a, b, accumulate}, site);
}

template <int Columns, Half Type, Major BMajor>
void wgmma(std::array<float, Columns / 2>& sums, const Fragment& a, std::uint64_t b, bool accumulate,
           Site site = Site::current()) {
  emulator::issue({Columns, Type, Major::k, BMajor, sums.data(), 0, b, accumulate, &a}, site);
}

inline void wgmma_fence(Site site = Site::current()) {
  emulator::meet_warp(site, nullptr, [](emulator::Warp& warp) { warp.tensor_core.fenced = true; });
}

inline void wgmma_commit(Site site = Site::current()) {
  emulator::meet_warp(site, nullptr, [](emulator::Warp& warp) {
    warp.tensor_core.reads.commit();
    warp.tensor_core.fenced = false;
  });
}

template <int Pending>
void wgmma_wait(Site site = Site::current()) {
  emulator::meet_warp(site, nullptr, [](emulator::Warp& warp) { retire(warp.tensor_core, Pending); });
}

template <std::size_t Count>
void pin(std::array<float, Count>& /*sums*/) {}

inline void pin(Fragment& /*fragment*/) {}

}  // namespace tileweft::detail::ptx
