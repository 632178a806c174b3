#include "attention/common/partial.hpp"
#include "attention/merge/merge.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"

namespace tileweft::detail::attention {
namespace {

struct Merge : StreamingKernel {
  using Params = MergeParams;
  struct Shared {};

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int quads = params.quads();
    TILEWEFT_NO_UNROLL
    for (std::int64_t index = ptx::block_index() * threads + ptx::thread_index(); index < params.rows() * quads;
         index += ptx::block_count() * threads) {
      const Quad quad =
          Quad::in_row(params.setting.queries, static_cast<int>(index / quads), static_cast<int>(index % quads) * 4);
      Partial::merge<2>(params.parts, params.setting.scores.factor, [&](std::ptrdiff_t part) {
        return load(params, part, quad);
      }).finish(params.setting, params.o_is_aligned, QuadTarget::of(params.setting, quad));
    }
  }

  /// A normalised result is a `Partial` whose running maximum is its log-sum-exp, and whose sum is 1.
  TILEWEFT_DEVICE static Partial load(const Params& params, std::ptrdiff_t part, const Quad& quad) {
    const Matrix& o = params.first_o.first;
    const std::byte* const from =
        params.first_o[quad.layer].at(quad.head, quad.token, quad.column) + part * params.o_step_bytes;
    Partial partial{.running_max = *reinterpret_cast<const float*>(
                        params.first_lse.at(quad.layer, quad.head, quad.token) + part * params.lse_step_bytes),
                    .sum = 1};
    with_type(o.dtype, [&]<DType Type>() {
      TILEWEFT_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (quad.column + i < o.columns)
          partial.values[i] = Packed<Type, 1>::load(from + i * o.column_stride * size_of(Type))[0];
      }
    });
    return partial.running_max == -infinity ? Partial{} : partial;
  }
};

const KernelTable table{describe<Merge>("merge_attention")};

}  // namespace
}  // namespace tileweft::detail::attention
