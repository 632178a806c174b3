#pragma once

#include "planning/mainloop_plan.hpp"

// Turns a plan into the GEMM kernel's parameters.

namespace tileweft::detail {

/// A tensor map of a loadable matrix, whose boxes are `box_lines` tall.
TensorMap map_of(const Queue& queue, const Matrix& matrix, int box_lines, int box_bytes = line_bytes,
                 bool rounds_to_tf32 = false);

/// Also enqueues the copies of staged operands into `workspace`.
MainloopParams set_up_mainloop(const Queue& queue, const MainloopPlan& plan, const Matrix& a, const Matrix& b,
                               DType result, std::byte* workspace);

StoreParams set_up_store(const Queue& queue, const MainloopPlan& plan, const Output& output, float alpha);

}  // namespace tileweft::detail
