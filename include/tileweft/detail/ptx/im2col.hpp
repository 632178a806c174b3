#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// As `tma_load`, from a map of images: a line for each of 64 positions of the filter, through rows and images. If
/// `blocks` is not 0, it is as `tma_load_multicast`.
TILEWEFT_DEVICE void tma_load_im2col(void* to, const TensorMap& map, ImageCoordinates at, Mbarrier& barrier,
                                     std::uint16_t blocks) {
  asm volatile(
      "{ .reg .pred many; setp.ne.b16 many, %9, 0;"
      "  @many cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
      "    [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;"
      "  @!many cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      "    [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}; }" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(shared_address(&barrier)), "h"(at.tap_w),
      "h"(at.tap_h), "h"(blocks)
      : "memory");
}

}  // namespace tileweft::detail::ptx
