#pragma once

#include "runtime/output.hpp"
#include "tileweft/gemm.hpp"

namespace tileweft::test {

/// A `custom_gemm` whose function adds `c`, which is f32, as the GEMM itself would. The function leaves NaN in `c`, so
/// a second call for an element would show.
void gemm_adding_once(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const detail::Addend& c,
                      const GemmOptions& options, const Launch& launch);

}  // namespace tileweft::test
