#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

void mma(Half type, float* sums, const Fragment& a, std::array<std::uint32_t, 2> b, const Site& site);

template <Half Type>
void mma(float* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom, Site site = Site::current()) {
  mma(Type, sums, a, {top, bottom}, site);
}

void mma_tf32(float* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom, Site site = Site::current());
void mma_i8(std::int32_t* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom,
            Site site = Site::current());
void mma_in_quarters(float* sums, std::array<std::uint32_t, 2> a, std::array<std::uint32_t, 2> b,
                     Site site = Site::current());

}  // namespace tileweft::detail::ptx
