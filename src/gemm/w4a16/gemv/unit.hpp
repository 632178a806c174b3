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

/// Units of one warp tile that lie in consecutive weight tiles.
struct UnitRun {
  const std::byte* weight_tile;
  int warp_tile;  ///< Within it.
  int steps;
};

/// Warp-wide: copies a warp's units, one after the other, into its own warp tile of the stages. The `Source` says where
/// they lie, with `run_at(step)` and then `next_run()`. Unless it `has_units()`, a run's scales are zeros.
template <class Source>
class UnitLoader {
 public:
  TILEWEFT_DEVICE UnitLoader(const GemvParams& params, const Source& source, int step, int units, int own_warp_tile)
      : params_(params),
        source_(source),
        units_(units),
        codes_at_(codes_of(own_warp_tile)),
        scales_at_(scales_of(own_warp_tile)),
        has_scales_(scales_at_ < params.weight_tile_bytes) {
    seek(source_.run_at(step));
  }

  /// Closes a group of copies. If no unit is left, they read nothing.
  TILEWEFT_DEVICE void load_next(std::byte* stage) {
    const bool is_left = has_unit();
    ptx::copy_async_once(*reinterpret_cast<Vector*>(stage + codes_at_), codes_, is_left);
    ptx::copy_async_once(*reinterpret_cast<Vector*>(stage + codes_at_ + unit_bytes / 2), codes_ + unit_bytes / 2,
                         is_left);
    end_unit(stage);
  }

  /// The same, but TMA copies the codes, and arrives on `landed`. So many ordinary copies at once would stall the other
  /// kernel's loads from shared memory, which queue behind them.
  TILEWEFT_DEVICE void load_next_in_bulk(std::byte* stage, Mbarrier& landed) {
    if (ptx::lane_index() == 0) {
      ptx::arrive_expecting(landed, has_unit() ? unit_bytes : 0);
      if (has_unit()) ptx::bulk_copy(stage + codes_at_, codes_, unit_bytes, landed, true);
    }
    ptx::sync_warp();
    end_unit(stage);
  }

  /// Whether the next kernel should start. Any sooner, its weights would only delay ours.
  [[nodiscard]] TILEWEFT_DEVICE bool is_nearly_done() const { return units_ <= 5; }

 private:
  static constexpr int unit_bytes = WeightTile::code_bytes / WeightTile::warp_tiles;

  [[nodiscard]] TILEWEFT_DEVICE bool has_unit() const { return units_ > 0 && source_.has_units(); }

  /// Copies the unit's scales, and moves on.
  TILEWEFT_DEVICE void end_unit(std::byte* stage) {
    if (has_scales_) ptx::copy_async_once(*reinterpret_cast<Vector*>(stage + scales_at_), scales_, has_unit());
    ptx::commit_copies();
    --units_;
    codes_ += params_.weight_tile_bytes;
    scales_ += params_.weight_tile_bytes;
    if (--steps_left_ <= 0) seek(source_.next_run());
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

  TILEWEFT_DEVICE void seek(const UnitRun& run) {
    codes_ = run.weight_tile + codes_of(run.warp_tile);
    scales_ = run.weight_tile + scales_of(run.warp_tile);
    steps_left_ = run.steps;
  }

  const GemvParams& params_;
  Source source_;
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
