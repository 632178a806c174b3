#pragma once

#include "python/native/options.hpp"
#include "tileweft/moe.hpp"

namespace tileweft::python {

using InputsHandle = Annotated<"collections.abc.Sequence[object]">;

/// A tensor of 16 bits if the description is empty, and otherwise a packed weight.
GroupWeights group_weights_of(nb::handle tensor, const std::vector<std::int64_t>& description, const char* name);

/// The views of a `tileweft._ops.moe_operators.Inputs`, and the options.
struct ExpertsArguments {
  ExpertsArguments(nb::handle inputs, OptionsHandle values);

  ConstTensor x;
  Routes routes;
  ExpertWeights weights;
  ExpertsOptions options;
};

}  // namespace tileweft::python
