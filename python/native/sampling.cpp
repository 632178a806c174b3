#include "tileweft/sampling.hpp"

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

template <class Number>
PerRow<Number> per_row(Number number, TensorHandle tensor, const char* name) {
  if (tensor.is_none()) return number;
  return std::is_integral_v<Number> ? integer_view(tensor, name) : view_of(tensor, name);
}

void run_sample(HooksHandle hooks, TensorHandle tokens, TensorHandle logits, float temperature, std::int64_t top_k,
                float top_p, std::int64_t seed, std::int64_t position, TensorHandle temperatures, TensorHandle top_ks,
                TensorHandle top_ps, TensorHandle seeds, TensorHandle positions) {
  const Tensor logits_view = view_of(logits, "sample: logits");
  const Tensor tokens_view = integer_view(tokens, "sample: tokens");
  const SampleOptions options{.temperature = per_row(temperature, temperatures, "sample: temperature"),
                              .top_k = per_row(top_k, top_ks, "sample: top_k"),
                              .top_p = per_row(top_p, top_ps, "sample: top_p"),
                              .seed = per_row(seed, seeds, "sample: seed"),
                              .position = per_row(position, positions, "sample: position")};
  Framework framework(hooks, logits, logits_view.device);
  const Launch launch = framework.launch(sample_workspace_bytes(logits_view));
  const nb::gil_scoped_release released;
  sample(logits_view, tokens_view, options, launch);
}

}  // namespace

void bind_sampling(nb::module_& module) {
  module.def("sample", run_sample, "hooks"_a, "tokens"_a, "logits"_a, "temperature"_a, "top_k"_a, "top_p"_a, "seed"_a,
             "position"_a, "temperatures"_a.none(), "top_ks"_a.none(), "top_ps"_a.none(), "seeds"_a.none(),
             "positions"_a.none());
}

}  // namespace tileweft::python
