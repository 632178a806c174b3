#pragma once

#include <tuple>

#include "gemm/w4a16/params.hpp"
#include "kernels/mainloop/pipeline.hpp"
#include "kernels/tile/shared_tile.hpp"

namespace tileweft::detail::w4a16 {

/// The shared memory of a 4-bit kernel that has loader warps. The size of a weight tile differs from weight to weight,
/// so the number of stages is a run-time value.
template <W4Form Form, class Scheduler = std::tuple<>>
struct W4Ring {
  static_assert(Form.stages(quant::largest_weight_tile) >= 2);

  using Cursor = Pipeline<W4Form::most_stages>::Cursor;
  /// 64 columns of x for each token. A step takes two of these.
  using Lines = SwizzledLines<Form.tokens>;

  /// Every stage's x, and then every stage's weight tiles.
  alignas(Lines) std::array<std::byte, Form.ring_bytes()> ring;
  Pipeline<W4Form::most_stages> pipeline;
  /// For the splits of a cluster. The first completes when none of them reads its ring any more.
  Mbarrier rings_free;
  std::array<Mbarrier, Form.warps()> received;
  Scheduler scheduler;  ///< What a dynamic tile scheduler keeps.

  TILEWEFT_DEVICE Lines* x(int stage) { return reinterpret_cast<Lines*>(&ring[stage * Form.x_bytes()]); }
  TILEWEFT_DEVICE std::byte* weight_tile(const auto& params, int stage) {
    return &ring[params.stages * Form.x_bytes() + stage * Form.loaded_lines() * params.weight.weight_tile_bytes];
  }

  /// For a loader: calls `load(stage, barrier)` for each step of a piece, once that stage is empty.
  template <class Load>
  TILEWEFT_DEVICE void fill(const W4Params& params, Cursor& cursor, const Piece& piece, const Load& load) {
    TILEWEFT_NO_UNROLL
    for (int step = piece.begin; step < piece.end; ++step, cursor.advance(params.stages)) {
      pipeline.wait_until_empty(cursor);
      load(cursor.stage, pipeline.full[cursor.stage]);
    }
  }
};

}  // namespace tileweft::detail::w4a16
