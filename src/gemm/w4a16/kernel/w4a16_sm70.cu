#include "gemm/w4a16/kernel/consumer.hpp"
#include "kernels/describe.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "runtime/driver/map_layouts.hpp"
#include "tileweft/detail/ptx/mma.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The 4-bit GEMM on Volta and Turing, which have no asynchronous copies. While one step is multiplied, the next is
/// loading into registers: each lane's own weights, and its share of x, which then goes to shared memory.
///
/// `mma_in_quarters` needs eight lanes with the same positions along K. So a lane reads the words that the weight tile
/// holds for another lane, and each quarter of the warp accumulates a quarter of K. The quarters are added when a piece
/// ends.
template <W4Form Form>
struct VoltaW4Kernel {
  using Params = W4Params;

  static constexpr int threads = quant::WeightTile::warp_tiles * warp_size;
  static constexpr int blocks_per_sm = Form.blocks_per_sm();

  /// One step of x: two 128-byte lines for each token.
  using Step = SwizzledLines<2 * Form.tokens>;

  struct Shared {
    std::array<Step, 2> x;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    consume_pieces<Form, Half::f16>(params, warp, [&]<int Runs, bool Zeros>(auto& accumulator, const Piece& piece) {
      multiply<Runs, Zeros>(accumulator, params, shared, piece, warp);
    });
  }

 private:
  static constexpr int octets = Form.tokens / 8;
  static constexpr int token_vectors = quant::WeightTile::depth / 8;
  static constexpr int token_step = threads / token_vectors;

  /// A thread's share of a step of x.
  using Held = std::array<Vector, ceil_div(Form.tokens, token_step)>;
  /// For each *octet* of 8 tokens, an accumulator for the first of a lane's two outputs, and one for the second.
  using QuarterAccumulators = std::array<std::array<float, 8>, 2 * octets>;

  TILEWEFT_DEVICE static int quarter() { return ptx::lane_index() / 4 % 4; }
  /// The lane's index among the eight lanes of its quarter.
  TILEWEFT_DEVICE static int place() { return ptx::lane_index() % 4 + ptx::lane_index() / 16 * 4; }

  template <int Runs, bool Zeros>
  TILEWEFT_DEVICE static void multiply(WarpAccumulator<Form.tokens>& accumulator, const Params& params, Shared& shared,
                                       const Piece& piece, int warp) {
    PieceStart<Form> at(params, piece);
    WeightReader<Half::f16, Runs, Zeros> next(params.weight.weight_tile, warp, 4 * place() + quarter());
    next.read(at.weight_tile);
    Held held = fetch(params.x, at.x);
    QuarterAccumulators quarters{};
    ptx::sync_block();  // Other warps may still be reading the previous piece's x.
    TILEWEFT_NO_UNROLL
    for (int left = piece.end - piece.begin; left > 0; --left) {
      Step& x = shared.x[left % 2];
      store_x(held, x);
      auto reader = next;
      ptx::sync_block();
      if (left > 1) {
        at.weight_tile += params.weight.weight_tile_bytes;
        at.x.inner += quant::WeightTile::depth;
        next.read(at.weight_tile);
        held = fetch(params.x, at.x);
      }
      TILEWEFT_UNROLL
      for (int slice = 0; slice < quant::WeightTile::slices; ++slice)
        add_product(quarters, reader.fragment(slice), x, slice);
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < 2 * octets; ++i) add_quarters(quarters[i], &accumulator[2 * i]);
  }

  TILEWEFT_DEVICE static Held fetch(const TensorMap& map, Coordinates at) {
    const auto& layout = layout_in<TensorMapLayout>(map);
    const int column = at.inner + ptx::thread_index() % token_vectors * 8;
    const int columns = static_cast<int>(layout.sizes[0]) - column;
    Held held{};
    TILEWEFT_UNROLL
    for (int i = 0; i < int{std::tuple_size_v<Held>}; ++i) {
      const int token = ptx::thread_index() / token_vectors + i * token_step;
      if (token >= Form.tokens || at.outer + token >= layout.sizes[1] || columns <= 0) continue;
      const std::byte* const from = static_cast<const std::byte*>(layout.data) + at.batch * layout.stride_bytes[1] +
                                    (at.outer + token) * layout.stride_bytes[0] + 2LL * column;
      held[i] = columns >= 8 ? *reinterpret_cast<const Vector*>(from) : row_end(from, columns);
    }
    return held;
  }

  /// Loads the last `count` elements of a row, fewer than eight, padded with zeros.
  TILEWEFT_DEVICE static Vector row_end(const std::byte* from, int count) {
    std::array<std::uint64_t, 2> halves{};
    TILEWEFT_NO_UNROLL
    for (int i = count - 1; i >= 0; --i)
      halves = {halves[0] << 16U | reinterpret_cast<const std::uint16_t*>(from)[i],
                halves[1] << 16U | halves[0] >> 48U};
    return std::bit_cast<Vector>(halves);
  }

  TILEWEFT_DEVICE static void store_x(const Held& held, Step& x) {
    const int vector = ptx::thread_index() % token_vectors;
    TILEWEFT_UNROLL
    for (int i = 0; i < int{std::tuple_size_v<Held>}; ++i) {
      const int token = ptx::thread_index() / token_vectors + i * token_step;
      if (token < Form.tokens) x.vector(vector / 8 * Form.tokens + token, vector % 8) = held[i];
    }
  }

  TILEWEFT_DEVICE static void add_product(QuarterAccumulators& accumulator, const Fragment& weights, const Step& x,
                                          int slice) {
    TILEWEFT_UNROLL
    for (int octet = 0; octet < octets; ++octet) {
      const auto& line = (&x.lines[place()])[slice / 4 * Form.tokens + 8 * octet];
      const auto pair = [&](int half) { return line[(slice % 4 * 2 + half) ^ place()].words[quarter()]; };
      const std::array tokens{pair(0), pair(1)};
      ptx::mma_in_quarters(accumulator[2 * octet].data(), {weights[0], weights[2]}, tokens);
      ptx::mma_in_quarters(accumulator[2 * octet + 1].data(), {weights[1], weights[3]}, tokens);
    }
  }

  /// Adds the four quarters' 8 x 8 accumulators, and leaves this lane's two totals in `pair`, laid out as by `mma`.
  TILEWEFT_DEVICE static void add_quarters(const std::array<float, 8>& accumulator, float* pair) {
    // Two lanes each hold two values. A lane totals the value that its `bit` picks, and sends the other to its partner.
    const auto fold = [](float first, float second, int bit) {
      const bool keeps_second = (ptx::lane_index() & bit) != 0;
      return (keeps_second ? second : first) + ptx::exchange(keeps_second ? first : second, bit);
    };
    const int row = ptx::lane_index() / 4;
    const int column = ptx::lane_index() % 4 * 2;
    const int holder = (row & 1) + (column & 2) + (row & 2) * 2 + (column & 4) * 2 + (row & 4) * 4;
    TILEWEFT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float total =
          fold(fold(accumulator[i], accumulator[i + 4], 8), fold(accumulator[i + 2], accumulator[i + 6], 8), 4);
      pair[i] = std::bit_cast<float>(ptx::broadcast(std::bit_cast<int>(total), holder));
    }
  }
};

template <W4Form Form>
Kernel kernel_of() {
  return describe<VoltaW4Kernel<Form>>(Form.kernel(Half::f16), {Form.tier});
}

const KernelTable table{kernel_of<volta_w4_forms[0]>(), kernel_of<volta_w4_forms[1]>()};

}  // namespace
}  // namespace tileweft::detail::w4a16
