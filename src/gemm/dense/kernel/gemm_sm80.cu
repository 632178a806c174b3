#include "gemm/dense/kernel/config.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"

namespace tileweft::detail::dense {
namespace {

/// With few tokens, they should lie along the tile's narrow side. That transposes the output, so the narrowest tile
/// also stores column-major.
struct Portable : Dense<StoreEpilogue<Tier::sm80>> {
  struct Epilogue : Dense::Epilogue {
    using Dense::Epilogue::Epilogue;

    template <int Columns>
    TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
      StoreEpilogue::write<Columns == sideways_columns>(accumulator, tile, row);
    }
  };
};

const KernelTable table = portable_gemm_table<Portable, portable_forms>();
const KernelTable other_types = portable_gemm_table<Portable, portable_other_type_forms, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail::dense
