#include "gemm/w4a16/gather.hpp"

#include <algorithm>

namespace tileweft::detail::w4a16 {

void gather_columns(const Queue& queue, const Matrix& from, const std::int32_t* columns, const Matrix& to) {
  using Params = GatherColumnsParams;
  const auto fours = static_cast<int>(to.columns / 4);
  const int places = queue.most_blocks(Params::blocks_per_sm);
  const auto row_blocks = static_cast<int>(std::min<std::int64_t>(to.batches * to.rows, places));
  // Every window reads the whole of each row, so there are several windows only if SMs would otherwise be idle.
  const int windows = std::clamp(queue.processors / row_blocks, 1, ceil_div(fours, Params::threads));
  queue.launch("gather_columns", {.blocks = row_blocks * windows, .dependent = true},
               Params{.from = from,
                      .to = to,
                      .columns = reinterpret_cast<const Vector*>(columns),
                      .buffered = from.is_whole_vectors() && from.columns / 8 <= Params::buffer_vectors,
                      .rows = Divisor(static_cast<int>(to.rows)),
                      .row_blocks = row_blocks,
                      .windows = Divisor(windows),
                      .window_fours = round_up(ceil_div(fours, windows), 4)});
}

}  // namespace tileweft::detail::w4a16
