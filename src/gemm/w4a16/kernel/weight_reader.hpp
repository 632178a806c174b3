#pragma once

#include "gemm/w4a16/kernel/dequantizer.hpp"
#include "quant/packing/weight_tile.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {

/// Calls `action.operator()<Runs, Zeros>()` for the weight tile's layout, so that these branches stay outside the
/// mainloop.
template <class Action>
TILEWEFT_DEVICE void with_layout(const quant::WeightTile& weight_tile, const Action& action) {
  const auto with_zeros = [&]<int Runs>() {
    if (weight_tile.has_zeros) return action.template operator()<Runs, true>();
    action.template operator()<Runs, false>();
  };
  if (weight_tile.runs == 1) return with_zeros.template operator()<1>();
  if (weight_tile.runs == 2) return with_zeros.template operator()<2>();
  if (weight_tile.runs == 3) return with_zeros.template operator()<3>();
  with_zeros.template operator()<4>();
}

/// Holds a lane's codes and scales for one warp tile of a weight tile, and dequantises them into fragments.
template <Half Type, int Runs, bool Zeros, class Decoder = Dequantizer<Type, Zeros>>
class WeightReader {
 public:
  /// Warp-wide. The reader takes the words that the weight tile holds for `lane`. Without the broadcast, every step
  /// would wait to read the scales' type from the kernel's parameters.
  TILEWEFT_DEVICE WeightReader(const quant::WeightTile& weight_tile, int warp_tile, int lane = ptx::lane_index())
      : words_at_(quant::WeightTile::word_offset(warp_tile, lane, 0)),
        groups_at_(weight_tile.scale_offset(weight_tile.first_scale_group_of_lane(lane),
                                            warp_tile * quant::WeightTile::warp_tile_outputs + lane / 4 * 2)),
        converts_(ptx::broadcast(weight_tile.scale_type != Type ? 1 : 0, 0) != 0) {}

  TILEWEFT_DEVICE void read(const std::byte* weight_tile) {
    TILEWEFT_UNROLL
    for (int i = 0; i < 2; ++i)
      words_[i] =
          *reinterpret_cast<const Vector*>(weight_tile + words_at_ + quant::WeightTile::word_offset(0, 0, 4 * i));
    TILEWEFT_UNROLL
    for (int run = 0; run < Runs; ++run)
      groups_[run] = reinterpret_cast<const Group*>(weight_tile + groups_at_)[run * quant::WeightTile::outputs / 2];
  }

  /// Slices must be taken in order.
  TILEWEFT_DEVICE Fragment fragment(int slice) {
    constexpr quant::WeightTile weight_tile{.runs = Runs};
    if (slice == 0 || weight_tile.run_of(slice) != weight_tile.run_of(slice - 1)) {
      const auto& pairs = groups_[weight_tile.run_of(slice)].pairs;
      dequantize_ = {pairs.front(), converts_, pairs.back()};
    }
    return dequantize_(word(slice));
  }

  [[nodiscard]] TILEWEFT_DEVICE std::uint32_t word(int slice) const { return words_[slice / 4].words[slice % 4]; }
  /// A run's zero points for the lane's two outputs, in f16.
  [[nodiscard]] TILEWEFT_DEVICE std::uint32_t zeros(int run) const {
    return Zeros ? groups_[run].pairs.back() : 0x4800'4800;
  }
  [[nodiscard]] TILEWEFT_DEVICE float scale(int run, int output) const {
    constexpr Half other = Type == Half::f16 ? Half::bf16 : Half::f16;
    const auto bits = static_cast<std::uint16_t>(groups_[run].pairs.front() >> (16 * output));
    return converts_ ? ptx::widen<other>(bits) : ptx::widen<Type>(bits);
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
  Decoder dequantize_;
};

}  // namespace tileweft::detail::w4a16
