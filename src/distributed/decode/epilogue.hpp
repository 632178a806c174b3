#pragma once

#include "attention/common/partial.hpp"
#include "comm/roll_call.hpp"
#include "distributed/common/transfer.hpp"
#include "distributed/decode/params.hpp"

namespace tileweft::detail::distributed {

/// The decode epilogue across ranks, with the interface of `DecodeEpilogue`. It stores each of this rank's partial
/// results in every rank's heap as soon as the result is complete. Once all have been sent, the blocks divide the rows
/// among themselves and merge the ranks' results in rank order. No rank reads another's heap, so the call needs no
/// closing barrier. If the blocks are not all on the GPU together, the last one merges every row.
template <attention::DecodeForm Form>
class RanksEpilogue {
 public:
  using Params = RanksDecodeParams;

  static constexpr bool needs_every_block = true;

  struct Target {
    int row = -1;
    int column = 0;

    [[nodiscard]] TILEWEFT_DEVICE bool exists() const { return row >= 0; }
  };

  TILEWEFT_DEVICE explicit RanksEpilogue(const Params& params) : params_(params) {}

  TILEWEFT_DEVICE void open() const {
    if (ptx::block_index() == 0 && ptx::thread_index() < warp_size) comm::Signals(params_.call).announce();
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void prepare() { has_met_ = has_met_ || comm::Signals(params_.call).meet(); }

  [[nodiscard]] TILEWEFT_DEVICE Target target_of(const attention::Quad& quad) const {
    const attention::Side& queries = params_.setting.queries;
    return {(quad.layer * queries.tokens + quad.token) * queries.heads + quad.head, quad.column};
  }

  TILEWEFT_DEVICE void write(const attention::Partial& partial, const Target& target) const {
    TILEWEFT_NO_UNROLL
    for (int peer = 0; has_met_ && peer < world().size; ++peer)
      partial.store(row_in(world().segments[peer].heap, world().rank, target.row), Form.size, target.column);
  }

  template <class Row>
  TILEWEFT_DEVICE void write_quads(const Row& row, const attention::Quad& first, int step) const {
    TILEWEFT_NO_UNROLL
    for (Target target = target_of(first); target.column < Form.size; target.column += step)
      write(row.at(target.column), target);
  }

  TILEWEFT_DEVICE void close() {
    const comm::Signals signals(params_.call);
    prepare();
    ptx::sync_block();
    const bool is_last = !ptx::all_in_block(ptx::thread_index() >= warp_size || !report_if_last(signals));
    if (is_last || ptx::block_index() * rows_at_once < params_.output_rows) {
      const bool is_shared = comm::RollCall(world()).await() == comm::RollCall::Result::together;
      if (is_shared || is_last)
        merge_ranks(signals, is_shared ? ptx::block_index() : 0, is_shared ? ptx::block_count() : 1);
    }
    ptx::sync_block();
    if (ptx::thread_index() > 0 || !comm::Signals::is_last_block(params_.call, ptx::block_count())) return;
    world().own.control->roll_call = 0;
    comm::Signals::open_next(params_.call);
  }

 private:
  static constexpr int quads = Form.size / 4;
  static constexpr int rows_at_once = attention::DecodeForm::merge_threads / quads;

  [[nodiscard]] TILEWEFT_DEVICE const WorldHandle& world() const { return params_.call.world; }

  [[nodiscard]] TILEWEFT_DEVICE float* row_in(std::byte* heap, std::int64_t sender, int row) const {
    return reinterpret_cast<float*>(heap) + (sender * params_.output_rows + row) * Form.row_floats();
  }

  /// Warp-wide, once the block has sent all its results. Returns whether it is the last to have done so.
  [[nodiscard]] TILEWEFT_DEVICE bool report_if_last(const comm::Signals& signals) const {
    const bool is_last = ptx::lane_index() != 0 || comm::RollCall(world()).answer();
    ptx::sync_warp();
    if (!ptx::all_lanes(is_last)) return false;
    if (!ptx::all_lanes(!has_failed(world()))) return true;
    for (int peer = ptx::lane_index(); peer < world().size; peer += warp_size) signals.report(peer, 0, 0);
    ptx::sync_warp();
    return true;
  }

  /// Merges the rows of block `block` of `blocks`.
  TILEWEFT_DEVICE void merge_ranks(const comm::Signals& signals, int block, int blocks) const {
    const attention::AttentionSetting& setting = params_.setting;
    const bool is_valid =
        has_met_ && Transfer::await_all(0, world().size, [&](int rank) { return signals.await(rank, 0, 0); });
    const int column = ptx::thread_index() % quads * 4;
    TILEWEFT_NO_UNROLL
    for (int row = block * rows_at_once + ptx::thread_index() / quads; row < params_.output_rows;
         row += blocks * rows_at_once) {
      attention::Partial total =
          attention::Partial::merge<4>(is_valid ? world().size : 0, setting.scores.factor, [&](std::ptrdiff_t rank) {
            return attention::Partial::load(row_in(world().own.heap, rank, row), Form.size, column);
          });
      if (!is_valid) total.sum = not_a_number;
      total.finish(setting, params_.o_is_aligned,
                   attention::QuadTarget::of(setting, attention::Quad::in_row(setting.queries, row, column)));
    }
  }

  const Params& params_;
  bool has_met_ = false;
};

}  // namespace tileweft::detail::distributed
