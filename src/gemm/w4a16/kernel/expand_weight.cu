#include "copy/vectors.hpp"
#include "gemm/w4a16/expand.hpp"
#include "gemm/w4a16/kernel/dequantizer.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// A thread takes an *octet* of eight outputs, whose codes the weight tile holds for four lanes of the GEMM, through
/// half of the tile's slices. That gives it a vector for each of 16 inputs. Sixteen neighbouring threads write an
/// input's 128 outputs, and neighbouring blocks the next 128.
template <Half Type, bool Zeros, class Decoder>
struct ExpandWeight {
  using Params = ExpandParams;
  using WeightTile = quant::WeightTile;
  struct Shared {};
  static constexpr int threads = Params::threads;
  static constexpr int blocks_per_sm = Params::blocks_per_sm;
  static constexpr int slices = WeightTile::slices / 2;
  static constexpr int pairs = 4;  ///< Of outputs, in an octet.

  struct alignas(8) TwoInputs {
    std::array<std::int32_t, 2> numbers;
  };

  /// All that a thread reads of a weight tile. It is loaded at once, since no load can pass a store.
  struct Share {
    std::array<Vector, pairs> codes;
    std::array<std::array<Vector, Zeros ? 2 : 1>, slices> groups;
    std::array<std::array<TwoInputs, 2>, slices> inputs;
  };

  TILEWEFT_DEVICE static int octet() { return ptx::thread_index() % 16; }

  /// One of the weight tiles that hold a part of `w`.
  struct Source {
    int batch;
    int line;
    std::int64_t step;
    const std::byte* data;

    TILEWEFT_DEVICE Source(const Params& params, int tile) {
      const int earlier_steps = params.lines.divide(tile);
      batch = params.steps.divide(earlier_steps);
      step = params.first_step + earlier_steps - batch * params.steps.value();
      line = params.first_line + tile - earlier_steps * params.lines.value();
      data = params.packed + ((batch * params.all_lines + line) * params.all_steps + step) * params.weight_tile.bytes();
    }
  };

  /// The last tiles go first, so that L2 still holds the start of `w` for the kernel that reads it.
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    for (int tile = params.tiles - 1 - ptx::block_index(); tile >= 0; tile -= ptx::block_count()) {
      const Source source(params, tile);
      const Share share = read(params.weight_tile, source.data, params.columns + source.step * WeightTile::depth);
      if (const int at = ptx::thread_index() * 128; tile >= ptx::block_count() && at < params.weight_tile.bytes())
        ptx::prefetch_line(Source(params, tile - ptx::block_count()).data + at);
      write(params, share, source.batch, source.line * WeightTile::outputs + 8 * octet() - params.first_output);
    }
  }

  TILEWEFT_DEVICE static Share read(const WeightTile& weight_tile, const std::byte* data, const std::int32_t* columns) {
    const int in_quad = ptx::thread_index() / 16 % 4;
    const int first_slice = ptx::thread_index() / 64 * slices;
    Share share{};
    TILEWEFT_UNROLL
    for (int pair = 0; pair < pairs; ++pair) {
      const int lane = (octet() % 2 * pairs + pair) * 4 + in_quad;
      share.codes[pair] =
          *reinterpret_cast<const Vector*>(data + WeightTile::word_offset(octet() / 2, lane, first_slice));
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < slices; ++i) {
      const int group = weight_tile.first_scale_group_of_lane(in_quad) + weight_tile.run_of(first_slice + i);
      const auto* groups = reinterpret_cast<const Vector*>(data + weight_tile.scale_offset(group, 8 * octet()));
      share.groups[i].front() = groups[0];
      if constexpr (Zeros) share.groups[i].back() = groups[1];
      const auto* inputs = reinterpret_cast<const TwoInputs*>(columns + (first_slice + i) * WeightTile::slice_depth);
      share.inputs[i] = {inputs[in_quad], inputs[in_quad + 4]};
    }
    return share;
  }

  /// The weights of one pair of outputs in one slice.
  TILEWEFT_DEVICE static Fragment dequantize(const Share& share, int slice, int pair, bool converts) {
    const auto word = [&](int i) { return share.groups[slice][i / 4].words[i % 4]; };
    const Decoder dequantizer(word(Zeros ? 2 * pair : pair), converts, Zeros ? word(2 * pair + 1) : 0);
    Fragment fragment = dequantizer(share.codes[pair].words[slice]);
    if constexpr (weight_unit(Type) != 1) {
      const std::uint32_t unit = ptx::pack<Type>(weight_unit(Type), weight_unit(Type));
      TILEWEFT_UNROLL
      for (int i = 0; i < 4; ++i) fragment[i] = ptx::fma<Type>(fragment[i], unit, 0);
    }
    return fragment;
  }

  /// Stores the outputs after the first `skipped`. A loop keeps this rare case's code small.
  TILEWEFT_DEVICE static void store_part(Vector outputs, int skipped, const Run& run, std::int64_t step) {
    TILEWEFT_NO_UNROLL
    for (int i = -skipped; i < run.count; ++i, outputs = shifted(outputs, {}, 2)) {
      if (i >= 0)
        *reinterpret_cast<std::uint16_t*>(run.first + i * step) = static_cast<std::uint16_t>(outputs.words[0]);
    }
  }

  /// `row` is the octet's first in `w`, and is negative if `w` starts after it.
  TILEWEFT_DEVICE static void write(const Params& params, const Share& share, int batch, int row) {
    const Matrix& w = params.w;
    const auto columns = static_cast<std::uint32_t>(w.columns);
    std::byte* const first = element_of<std::uint16_t>(w, batch, std::max(row, 0), 0);
    const int count = std::min(row + 8, static_cast<int>(w.rows)) - std::max(row, 0);
    TILEWEFT_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      std::array<Fragment, pairs> fragments{};
      TILEWEFT_UNROLL
      for (int pair = 0; pair < pairs; ++pair)
        fragments[pair] = dequantize(share, slice, pair, params.weight_tile.scale_type != Type);
      TILEWEFT_UNROLL
      for (int position = 0; position < 4; ++position) {
        Vector outputs{};
        TILEWEFT_UNROLL
        for (int pair = 0; pair < pairs; ++pair) {
          const std::uint32_t even = fragments[pair][position / 2 * 2];
          const std::uint32_t odd = fragments[pair][position / 2 * 2 + 1];
          outputs.words[pair] = position % 2 == 0 ? (even & 0xFFFFU) | odd << 16U : even >> 16U | (odd & 0xFFFF'0000U);
        }
        const auto column = static_cast<std::uint32_t>(share.inputs[slice][position / 2].numbers[position % 2]) -
                            static_cast<std::uint32_t>(params.first_input);
        if (column >= columns) continue;
        std::byte* const to = first + 2 * w.column_stride * column;
        if (params.is_aligned && count == 8) {
          *reinterpret_cast<Vector*>(to) = outputs;
        } else {
          store_part(outputs, std::max(-row, 0), {to, count}, 2 * w.row_stride);
        }
      }
    }
  }
};

template <Half Type, bool Zeros, bool IsE2m1 = false>
Kernel describe_expansion() {
  using Decoder = std::conditional_t<IsE2m1, E2m1Dequantizer<Type>, Dequantizer<Type, Zeros>>;
  return describe<ExpandWeight<Type, Zeros, Decoder>>(
      ExpandParams::kernel(Type, {.has_zeros = Zeros, .is_e2m1 = IsE2m1}));
}

const KernelTable table{describe_expansion<Half::f16, false>(),       describe_expansion<Half::f16, true>(),
                        describe_expansion<Half::bf16, false>(),      describe_expansion<Half::bf16, true>(),
                        describe_expansion<Half::f16, false, true>(), describe_expansion<Half::bf16, false, true>()};

}  // namespace
}  // namespace tileweft::detail::w4a16
