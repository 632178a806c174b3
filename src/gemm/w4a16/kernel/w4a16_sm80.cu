#include "gemm/w4a16/kernel/consumer.hpp"
#include "gemm/w4a16/kernel/mainloop_sm80.hpp"
#include "kernels/describe.hpp"
#include "kernels/loader/box_copy.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The 4-bit GEMM on the portable tier. It is the Hopper kernel, with `mma` for `wgmma` and `cp.async` for TMA.
///
///     warps 0-7    consumers: a warp tile of each weight tile, and all of x -> registers -> tensor cores -> epilogue
///     warps 8, 9   load x
///     warp 10      loads weight tiles
template <W4Form Form, Half Type>
struct PortableW4Kernel {
  using Params = W4Params;
  using Shared = W4Ring<Form>;
  using Cursor = Shared::Cursor;

  static constexpr int consumers = quant::WeightTile::warp_tiles;
  static constexpr int x_loaders = 2;
  static constexpr int threads = (consumers + warps_per_warpgroup) * warp_size;
  static constexpr int blocks_per_sm = Form.blocks_per_sm();

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    if (warp == consumers && ptx::elect_one()) shared.pipeline.init((x_loaders + 1) * warp_size, consumers);
    ptx::sync_block();

    if (warp < consumers) {
      Cursor cursor;
      consume_pieces<Form, Type>(params, warp, [&]<int Runs, bool Zeros>(auto& accumulator, const Piece& piece) {
        WeightReader<Type, Runs, Zeros> reader(params.weight.weight_tile, warp);
        multiply_portably<Type>(accumulator, reader, params, shared, cursor, piece.end - piece.begin);
      });
    } else if (warp < consumers + x_loaders) {
      load_x(params, shared);
    } else if (warp == consumers + x_loaders) {
      load_weight_tiles(params, shared);
    }
  }

 private:
  TILEWEFT_DEVICE static void load_x(const Params& params, Shared& shared) {
    const BoxCopier<x_loaders * warp_size> copier(ptx::thread_index());
    Cursor cursor;
    for (const Piece piece : BlockPosition<Form>::pieces(params.work)) {
      Coordinates at = PieceStart<Form>(params, piece).x;
      shared.fill(params, cursor, piece, [&](int stage, Mbarrier& full) {
        TILEWEFT_UNROLL
        for (int i = 0; i < 2; ++i, at.inner += quant::WeightTile::depth / 2)
          copier.load<Form.tokens, 2>(shared.x(stage)[i], 0, params.x, at);
        ptx::arrive_after_copies(full);
      });
    }
    ptx::wait_for_copies();
  }

  TILEWEFT_DEVICE static void load_weight_tiles(const Params& params, Shared& shared) {
    Cursor cursor;
    for (const Piece piece : BlockPosition<Form>::pieces(params.work)) {
      const std::byte* from = PieceStart<Form>(params, piece).weight_tile;
      shared.fill(params, cursor, piece, [&](int stage, Mbarrier& full) {
        copy_weight_tile(shared.weight_tile(params, stage), from, params.weight.weight_tile_bytes);
        ptx::arrive_after_copies(full);
        from += params.weight.weight_tile_bytes;
      });
    }
    ptx::wait_for_copies();
  }
};

template <W4Form Form, Half Type>
Kernel kernel_of() {
  return describe<PortableW4Kernel<Form, Type>>(Form.kernel(Type), {Form.tier});
}

const KernelTable table = []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
  return KernelTable{kernel_of<portable_w4_forms[I], Half::f16>()..., kernel_of<portable_w4_forms[I], Half::bf16>()...};
}(std::make_index_sequence<portable_w4_forms.size()>());

}  // namespace
}  // namespace tileweft::detail::w4a16
