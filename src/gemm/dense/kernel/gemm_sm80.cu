#include "gemm/dense/kernel/config.hpp"
#include "kernels/mainloop/kernel_sm80.hpp"

namespace tileweft::detail::dense {
namespace {

/// Few tokens should take the tile's narrow side, which makes the output column-major.
struct Portable : Dense<StoreSink<Tier::sm80>> {
  struct Sink : Dense::Sink {
    using Dense::Sink::Sink;

    template <int Columns>
    TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
      StoreSink::write<Columns == sideways_columns>(slab, tile, row);
    }
  };
};

const KernelTable table = portable_gemm_table<Portable, portable_forms>();
const KernelTable other_types = portable_gemm_table<Portable, portable_other_type_forms, DType::i8, DType::f32>();

}  // namespace
}  // namespace tileweft::detail::dense
