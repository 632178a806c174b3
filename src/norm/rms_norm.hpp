#pragma once

#include "norm/params.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/device.hpp"
#include "tileweft/norm.hpp"

// What other operations need to have a norm of their own.

namespace tileweft::detail {

/// For rows of `columns`. Errors call the weight `weight_name`.
NormSetting check_norm(Arguments& arguments, std::string_view weight_name, const RmsNorm& norm, std::int64_t columns);

NormProblem check_rms_norm(Arguments& arguments, const ConstTensor& x, const RmsNorm& norm, const Tensor& y,
                           const RmsNormOptions& options);

/// Whether the rows of all its matrices are whole, aligned vectors of eight elements.
bool has_whole_octets(const NormProblem& problem);

/// On any device.
void run_rms_norm(const Queue& queue, const NormProblem& given);

/// For a norm on the CPU: multiplies `row` by its factor and the weights.
void normalize(const NormSetting& norm, std::span<float> row);

}  // namespace tileweft::detail
