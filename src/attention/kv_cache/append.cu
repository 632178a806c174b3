#include "attention/kv_cache/append.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::attention {
namespace {

struct Append : StreamingKernel {
  using Params = AppendParams;
  struct Shared {};
  static constexpr int warps = threads / warp_size;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const CachedKeys& cache = params.cache;
    const std::int64_t heads = params.heads;
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (std::int64_t row = ptx::block_index() * warps + ptx::thread_index() / warp_size; row < params.rows;
         row += ptx::block_count() * warps) {
      const auto head = static_cast<int>(row % heads);
      const auto token = static_cast<int>(row / heads % cache.appended);
      const auto sequence = static_cast<int>(row / heads / cache.appended);
      const Span span = cache.span(sequence);
      const int key = span.length - cache.appended + token;
      const int page = span.is_valid ? cache.page_of(sequence, key) : -1;
      if (!cache.has_page(page)) continue;
      const Place from{sequence, head, token};
      const Place to{page, head, cache.row_of(key)};
      copy_row(params.new_k, from, cache.k, to);
      copy_row(params.new_v, from, cache.v, to);
    }
  }

  TILEWEFT_DEVICE static void copy_row(const RowSource& source, Place from, const RowSource& target, Place to) {
    const auto* const in = reinterpret_cast<const std::uint16_t*>(source.row(from.layer, from.head, from.row));
    auto* const out = reinterpret_cast<std::uint16_t*>(target.row(to.layer, to.head, to.row));
    const int lane = ptx::lane_index();
    if (source.is_aligned && target.is_aligned) {
      if (8 * lane < source.columns) reinterpret_cast<Vector*>(out)[lane] = reinterpret_cast<const Vector*>(in)[lane];
      return;
    }
    for (int column = lane; column < source.columns; column += warp_size)
      out[column * target.column_stride] = in[column * source.column_stride];
  }
};

const KernelTable table{describe<Append>("append_to_cache")};

}  // namespace
}  // namespace tileweft::detail::attention
