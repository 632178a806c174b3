#include "tileweft/moe.hpp"

#include <nanobind/stl/vector.h>

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/moe.hpp"
#include "python/native/world.hpp"
#include "tileweft/parallel_moe.hpp"

namespace tileweft::python {

GroupWeights group_weights_of(nb::handle tensor, const std::vector<std::int64_t>& description, const char* name) {
  if (description.empty()) return ConstTensor(view_of(tensor, name));
  return weight_in(tensor, description);
}

ExpertsArguments::ExpertsArguments(nb::handle inputs, OptionsHandle values) {
  const auto tensor = [&](int place) { return nb::object(inputs[place]); };
  const auto weights_at = [&](int place, const char* name) {
    return group_weights_of(tensor(place), nb::cast<std::vector<std::int64_t>>(inputs[place + 5]), name);
  };
  x = view_of(tensor(0), "experts: x");
  routes = {integer_view(tensor(1), "experts: ids"), view_of(tensor(2), "experts: weights")};
  weights = {weights_at(3, "experts: gate_up"), weights_at(4, "experts: down"),
             optional_view(tensor(5), "experts: gate_up_bias"), optional_view(tensor(6), "experts: down_bias")};
  options.c = optional_view(tensor(7), "experts: c");
  OptionReader given("experts", values);
  given.read<"activation">(options.activation, activation_names);
  given.read<"gating">(options.gating, gating_names);
  given.read<"limit">(options.limit);
  given.read<"gate_scale">(options.gate_scale);
  given.read<"up_offset">(options.up_offset);
  given.read<"first_expert">(options.first_expert);
  given.read<"all_experts">(options.all_experts);
  given.finish();
}

namespace {

void run_grouped_gemm(HooksHandle hooks, TensorHandle a, TensorHandle b, const std::vector<std::int64_t>& description,
                      TensorHandle ends, TensorHandle bias, TensorHandle d) {
  const Tensor a_view = view_of(a, "grouped_mm: mat_a");
  const GroupWeights weights = group_weights_of(b, description, "grouped_mm: mat_b");
  const Tensor ends_view = integer_view(ends, "grouped_mm: offs");
  const Tensor d_view = view_of(d, "grouped_mm: the result");
  const GroupedGemmOptions options{optional_view(bias, "grouped_mm: bias")};
  Framework framework(hooks, a, a_view.device);
  const Launch launch = framework.launch(grouped_gemm_workspace_bytes(a_view, weights, ends_view, d_view, options));
  const nb::gil_scoped_release released;
  grouped_gemm(a_view, weights, ends_view, d_view, options, launch);
}

void run_grouped_wgrad(HooksHandle hooks, TensorHandle dy, TensorHandle x, TensorHandle ends, TensorHandle dw) {
  const Tensor dy_view = view_of(dy, "grouped_mm: mat_a");
  const Tensor x_view = view_of(x, "grouped_mm: mat_b");
  const Tensor ends_view = integer_view(ends, "grouped_mm: offs");
  const Tensor dw_view = view_of(dw, "grouped_mm: the result");
  Framework framework(hooks, dy, dy_view.device);
  const Launch launch = framework.launch(grouped_gemm_wgrad_workspace_bytes(dy_view, x_view, ends_view, dw_view));
  const nb::gil_scoped_release released;
  grouped_gemm_wgrad(dy_view, x_view, ends_view, dw_view, launch);
}

void run_route(HooksHandle hooks, TensorHandle logits, OptionsHandle values, TensorHandle ids, TensorHandle weights) {
  RouteOptions options;
  OptionReader given("route", values);
  given.read<"scoring">(options.scoring, scoring_names);
  given.read<"normalize">(options.normalize);
  given.read<"scale">(options.scale);
  options.bias = given.tensor<"bias">();
  given.read<"groups">(options.groups);
  given.read<"top_groups">(options.top_groups);
  given.read<"group_top_k">(options.group_top_k);
  given.finish();
  const Tensor logits_view = view_of(logits, "route: logits");
  route(logits_view, integer_view(ids, "route: ids"), view_of(weights, "route: weights"), options,
        Framework(hooks, logits, logits_view.device).launch(0));
}

void run_experts(HooksHandle hooks, InputsHandle inputs, OptionsHandle values, TensorHandle y, TensorHandle factors) {
  ExpertsArguments call(inputs, values);
  call.options.factors = optional_view(factors, "experts: factors");
  const Tensor y_view = view_of(y, "experts: y");
  Framework framework(hooks, y, y_view.device);
  const Launch launch =
      framework.launch(experts_workspace_bytes(call.x, call.routes, call.weights, y_view, call.options));
  const nb::gil_scoped_release released;
  experts(call.x, call.routes, call.weights, y_view, call.options, launch);
}

/// `results` are those of `ExpertsGradients`, in its order, with None for each that is not wanted.
void run_experts_backward(HooksHandle hooks, InputsHandle inputs, OptionsHandle values, TensorHandle factors,
                          TensorHandle dy, InputsHandle results) {
  ExpertsArguments call(inputs, values);
  call.options.factors = view_of(factors, "experts: factors");
  const auto result = [&](int place) { return optional_view(nb::object(results[place]), "experts: a gradient"); };
  const ExpertsGradients gradients{
      view_of(dy, "experts: dy"), result(0), result(1), result(2), result(3), result(4), result(5)};
  Framework framework(hooks, dy, gradients.dy.device);
  const Launch launch =
      framework.launch(experts_backward_workspace_bytes(call.x, call.routes, call.weights, gradients, call.options));
  const nb::gil_scoped_release released;
  experts_backward(call.x, call.routes, call.weights, gradients, call.options, launch);
}

void run_dispatch(HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle x, TensorHandle ids,
                  int experts, int max_tokens, TensorHandle rows, TensorHandle ends) {
  const Tensor x_view = view_of(x, "dispatch: x");
  const Tensor ids_view = integer_view(ids, "dispatch: ids");
  const Tensor rows_view = view_of(rows, "dispatch: rows");
  const Tensor ends_view = integer_view(ends, "dispatch: ends");
  const DispatchOptions options{experts, max_tokens};
  RankCall call(hooks, holder, sm_limit, x);
  call.run([&](World& world,
               const Launch& launch) { dispatch(world, x_view, ids_view, rows_view, ends_view, options, launch); },
           dispatch_workspace_bytes(call.world(), x_view, ids_view, rows_view, ends_view, options));
}

void run_combine(HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle rows, TensorHandle ids,
                 int experts, int max_tokens, TensorHandle y) {
  const Tensor rows_view = view_of(rows, "combine: rows");
  const Tensor ids_view = integer_view(ids, "combine: ids");
  const Tensor y_view = view_of(y, "combine: y");
  const DispatchOptions options{experts, max_tokens};
  RankCall call(hooks, holder, sm_limit, rows);
  call.run([&](World& world, const Launch& launch) { combine(world, rows_view, ids_view, y_view, options, launch); },
           combine_workspace_bytes(call.world(), rows_view, ids_view, y_view, options));
}

void run_parallel_experts(HooksHandle hooks, const WorldHolder& holder, int sm_limit, InputsHandle inputs,
                          OptionsHandle values, int max_tokens, TensorHandle y) {
  const ExpertsArguments given(inputs, values);
  const Tensor y_view = view_of(y, "parallel_experts: y");
  RankCall call(hooks, holder, sm_limit, y);
  call.run(
      [&](World& world, const Launch& launch) {
        parallel_experts(world, given.x, given.routes, given.weights, y_view, max_tokens, given.options, launch);
      },
      parallel_experts_workspace_bytes(call.world(), given.x, given.routes, given.weights, y_view, max_tokens,
                                       given.options));
}

}  // namespace

void bind_moe(nb::module_& module) {
  module.def("grouped_gemm", run_grouped_gemm, "hooks"_a, "a"_a, "b"_a, "description"_a, "ends"_a, "bias"_a.none(),
             "d"_a);
  module.def("grouped_wgrad", run_grouped_wgrad);
  module.def("route", run_route);
  module.def("experts", run_experts, "hooks"_a, "inputs"_a, "options"_a, "y"_a, "factors"_a.none());
  module.def("experts_backward", run_experts_backward);
  module.def("dispatch", run_dispatch);
  module.def("combine", run_combine);
  module.def("parallel_experts", run_parallel_experts);
}

}  // namespace tileweft::python
