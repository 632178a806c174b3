#include "tileweft/attention.hpp"

#include <optional>

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/options.hpp"
#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

AttentionOptions attention_options(OptionsHandle values) {
  OptionReader given("attention", values);
  AttentionOptions options;
  read_scores(given, options);
  given.read<"anchor">(options.anchor);
  given.read<"scheduler">(options.scheduler);
  Packing packing = Packing::tokens;
  given.read<"packing">(packing);
  const std::optional starts_q = given.tensor<"cu_seqlens_q">(integer_view);
  const std::optional starts_k = given.tensor<"cu_seqlens_k">(integer_view);
  if (starts_q.has_value() != starts_k.has_value())
    throw Error(ErrorKind::invalid_argument, "attention: give both cu_seqlens_q and cu_seqlens_k, or neither");
  if (starts_q && starts_k) options.varlen = Varlen{*starts_q, *starts_k, packing};
  given.finish();
  return options;
}

void run_attention(HooksHandle hooks, TensorHandle o, TensorHandle lse, TensorHandle q, TensorHandle k, TensorHandle v,
                   OptionsHandle values) {
  const Tensor q_view = operand_view(q, "attention: q");
  const Tensor k_view = operand_view(k, "attention: k");
  const Tensor v_view = operand_view(v, "attention: v");
  const Tensor o_view = view_of(o, "attention: out");
  AttentionOptions options = attention_options(values);
  options.lse = optional_view(lse, "attention: lse");
  Framework framework(hooks, q, q_view.device);
  const Launch launch = framework.launch(attention_workspace_bytes(q_view, k_view, v_view, o_view, options));
  const nb::gil_scoped_release released;
  attention(q_view, k_view, v_view, o_view, options, launch);
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", run_attention, "hooks"_a, "o"_a, "lse"_a.none(), "q"_a, "k"_a, "v"_a, "options"_a);
}

}  // namespace tileweft::python
