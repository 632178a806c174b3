#pragma once

#include "gemm/w4a16/kernel/dequantizer.hpp"
#include "quant/packing/weight_tile.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {

/// Holds a lane's part of one slab of a brick, and makes its fragments.
template <Half Type, int Runs, bool Zeros>
class SlabReader {
 public:
  /// Warp-wide. It reads what the brick has for `lane`. Without the broadcast, every step would wait to read the
  /// scales' type from the parameters.
  TILEWEFT_DEVICE SlabReader(const quant::Brick& brick, int slab, int lane = ptx::lane_index())
      : words_at_(quant::Brick::word_offset(slab, lane, 0)),
        groups_at_(
            brick.scale_offset(brick.first_slot_of_lane(lane), slab * quant::Brick::slab_outputs + lane / 4 * 2)),
        converts_(ptx::broadcast(brick.scale_type != Type ? 1 : 0, 0) != 0) {}

  TILEWEFT_DEVICE void read(const std::byte* brick) {
    TILEWEFT_UNROLL
    for (int i = 0; i < 2; ++i)
      words_[i] = *reinterpret_cast<const Vector*>(brick + words_at_ + quant::Brick::word_offset(0, 0, 4 * i));
    TILEWEFT_UNROLL
    for (int run = 0; run < Runs; ++run)
      groups_[run] = reinterpret_cast<const Group*>(brick + groups_at_)[run * quant::Brick::outputs / 2];
  }

  /// Slices must be taken in order.
  TILEWEFT_DEVICE Fragment fragment(int slice) {
    constexpr quant::Brick brick{.runs = Runs};
    if (slice == 0 || brick.run_of(slice) != brick.run_of(slice - 1)) {
      const auto& pairs = groups_[brick.run_of(slice)].pairs;
      dequantize_ = {pairs.front(), converts_, pairs.back()};
    }
    return dequantize_(words_[slice / 4].words[slice % 4]);
  }

 private:
  struct alignas(Zeros ? 8 : 4) Group {
    std::array<std::uint32_t, Zeros ? 2 : 1> pairs;
  };

  int words_at_;
  int groups_at_;
  bool converts_;
  std::array<Vector, 2> words_{};
  std::array<Group, Runs> groups_{};
  Dequantizer<Type, Zeros> dequantize_;
};

}  // namespace tileweft::detail::w4a16
