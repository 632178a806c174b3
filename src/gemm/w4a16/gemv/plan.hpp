#pragma once

#include "gemm/w4a16/choice.hpp"
#include "gemm/w4a16/gemv/params.hpp"
#include "gemm/w4a16/problem.hpp"

// The 4-bit GEMM for a few tokens.

namespace tileweft::detail::w4a16 {

/// Whether the kernel can run this shape. All of x must fit in shared memory.
bool suits_gemv(const W4Shape& shape, GemvForm form = GemvForm::alone);

/// A form for a model's layers, if the problem asks for one and suits it.
GemvForm gemv_form(const W4Shape& shape, const W4Problem& problem);

/// The warp tiles that a block takes.
std::int64_t gemv_block_warp_tiles(const W4Shape& shape);

/// `x` is the problem's, or a copy of it that has aligned rows.
void launch_gemv(const Queue& queue, const W4Shape& shape, const W4Problem& problem, const Matrix& x);

/// For a shape that suits the form. Only its first `warp_tiles` have outputs.
GemvParams gemv_params(const W4Shape& shape, const quant::WeightTile& weight_tile, const std::byte* weight,
                       GemvForm form, GemvInput input, int warp_tiles, const GemvResult& result);

}  // namespace tileweft::detail::w4a16
