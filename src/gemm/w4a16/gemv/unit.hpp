#pragma once

#include "gemm/w4a16/gemv/params.hpp"
#include "gemm/w4a16/kernel/weight_reader.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/matrix.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/mma.hpp"
#include "tileweft/detail/ptx/tma.hpp"

// How a warp of the GEMV kernel loads and multiplies its units.

namespace tileweft::detail::w4a16 {

using quant::WeightTile;

/// Warp-wide: copies a warp's units, one after the other, into its own warp tile of the stages.
class UnitLoader {
 public:
  TILEWEFT_DEVICE UnitLoader(const GemvParams& params, int warp_tile, int step, int units, int own_warp_tile)
      : params_(params),
        warp_tile_(warp_tile),
        units_(units),
        codes_at_(codes_of(own_warp_tile)),
        scales_at_(scales_of(own_warp_tile)),
        has_scales_(scales_at_ < params.weight_tile_bytes) {
    seek(step);
  }

  /// Closes a group of copies. If no unit is left, they read nothing.
  TILEWEFT_DEVICE void load_next(std::byte* stage) {
    const bool is_left = units_ > 0;
    ptx::copy_async_once(*reinterpret_cast<Vector*>(stage + codes_at_), codes_, is_left);
    ptx::copy_async_once(*reinterpret_cast<Vector*>(stage + codes_at_ + unit_bytes / 2), codes_ + unit_bytes / 2,
                         is_left);
    end_unit(stage);
  }

  /// The same, but TMA copies the codes, and arrives on `landed`. So many ordinary copies at once would stall the other
  /// kernel's loads from shared memory, which queue behind them.
  TILEWEFT_DEVICE void load_next_in_bulk(std::byte* stage, Mbarrier& landed) {
    if (ptx::lane_index() == 0) {
      ptx::arrive_expecting(landed, units_ > 0 ? unit_bytes : 0);
      if (units_ > 0) ptx::bulk_copy(stage + codes_at_, codes_, unit_bytes, landed, true);
    }
    ptx::sync_warp();
    end_unit(stage);
  }

  /// Whether the next kernel should start. Any sooner, its weights would only delay ours.
  [[nodiscard]] TILEWEFT_DEVICE bool is_nearly_done() const { return units_ <= 5; }

 private:
  static constexpr int unit_bytes = WeightTile::code_bytes / WeightTile::warp_tiles;

  /// Copies the unit's scales, and moves on.
  TILEWEFT_DEVICE void end_unit(std::byte* stage) {
    if (has_scales_) ptx::copy_async_once(*reinterpret_cast<Vector*>(stage + scales_at_), scales_, units_ > 0);
    ptx::commit_copies();
    --units_;
    codes_ += params_.weight_tile_bytes;
    scales_ += params_.weight_tile_bytes;
    if (--steps_left_ > 0) return;
    ++warp_tile_;
    seek(0);
  }

  TILEWEFT_DEVICE static int codes_of(int warp_tile) {
    return WeightTile::word_offset(warp_tile, ptx::lane_index(), 0);
  }

  /// A scale group of a warp tile is two vectors, or four with zero points.
  [[nodiscard]] TILEWEFT_DEVICE int scales_of(int warp_tile) const {
    const int shift = params_.weight_tile.has_zeros ? 2 : 1;
    const int group = ptx::lane_index() >> shift;
    return WeightTile::code_bytes +
           (((group * (WeightTile::warp_tiles - 1) + warp_tile) << shift) + ptx::lane_index()) * int{sizeof(Vector)};
  }

  TILEWEFT_DEVICE void seek(int step) {
    const std::int64_t line = warp_tile_ / unsigned{WeightTile::warp_tiles};
    const std::byte* const tile = params_.weight + (line * params_.steps.value() + step) * params_.weight_tile_bytes;
    codes_ = tile + codes_of(warp_tile_ & (WeightTile::warp_tiles - 1));
    scales_ = tile + scales_of(warp_tile_ & (WeightTile::warp_tiles - 1));
    steps_left_ = params_.steps.value() - step;
  }

  const GemvParams& params_;
  int warp_tile_;
  int units_;
  int codes_at_;
  int scales_at_;
  bool has_scales_;
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
  int steps_left_ = 0;
};

/// A lane's sums: two tokens of its first output, and then of its second.
using UnitSums = std::array<float, 4>;

/// Warp-wide: adds the product of each slice's `fragment_of` and the tokens, to `even` and `odd` in turn. `x` is what
/// the lane passes to `ldmatrix`.
template <Half Type>
TILEWEFT_DEVICE void multiply_slices(UnitSums& even, UnitSums& odd, const std::byte* x, const auto& fragment_of) {
  TILEWEFT_UNROLL
  for (int slice = 0; slice < WeightTile::slices; slice += 2) {
    const Fragment tokens =
        ptx::load_matrices(*reinterpret_cast<const Vector*>(x + slice * 2 * WeightTile::slice_depth));
    ptx::mma<Type>(even.data(), fragment_of(slice), tokens[0], tokens[1]);
    ptx::mma<Type>(odd.data(), fragment_of(slice + 1), tokens[2], tokens[3]);
  }
}

/// Warp-wide: adds the product of a unit that has one scale group, without rounding its weights. It multiplies by the
/// codes less their zero points, and scales the sums. That halves the 16-bit arithmetic, which with zero points would
/// take longer than loading the unit.
template <Half Type, bool Zeros>
TILEWEFT_DEVICE void multiply_exact(UnitSums& sums, const WeightReader<Type, 1, Zeros>& reader, const std::byte* x) {
  const Dequantizer<Type, true> codes(0, false, reader.zeros(0));
  // Each product waits for the one before it in its sums, so the even and odd slices have sums of their own.
  UnitSums even{};
  UnitSums odd{};
  multiply_slices<Type>(even, odd, x, [&](int slice) { return codes.differences(reader.word(slice)); });
  // Few checkpoints have zero points that are not whole numbers.
  if (Zeros && !ptx::all_lanes((codes.minus_fractions() & 0x7FFF'7FFFU) == 0)) {
    const std::uint32_t first = ptx::twice<0>(codes.minus_fractions());
    const std::uint32_t second = ptx::twice<1>(codes.minus_fractions());
    multiply_slices<Type>(even, odd, x, [&](int /*slice*/) { return Fragment{first, second, first, second}; });
  }
  TILEWEFT_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] += reader.scale(0, i / 2) * (even[i] + odd[i]);
}

}  // namespace tileweft::detail::w4a16
