#include "tileweft/attention.hpp"

#include <nanobind/stl/optional.h>

#include <cstdint>
#include <optional>

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

namespace nb = nanobind;

void run_attention(nb::handle hooks, nb::handle o, nb::handle lse, nb::handle q, nb::handle k, nb::handle v,
                   nb::handle sinks, nb::handle cu_seqlens_q, nb::handle cu_seqlens_k, std::optional<float> scale,
                   std::int64_t left, std::int64_t right, float softcap, std::uint8_t anchor, std::uint8_t packing,
                   std::uint8_t scheduler) {
  const Tensor q_view = operand_view(q, "attention: q");
  const Tensor k_view = operand_view(k, "attention: k");
  const Tensor v_view = operand_view(v, "attention: v");
  const Tensor o_view = view_of(o, "attention: out");
  AttentionOptions options{.scale = scale,
                           .window = {left, right},
                           .anchor = static_cast<Anchor>(anchor),
                           .softcap = softcap,
                           .sinks = optional_view(sinks, "attention: sinks"),
                           .scheduler = static_cast<AttentionScheduler>(scheduler)};
  if (!lse.is_none()) options.lse = view_of(lse, "attention: lse");
  if (!cu_seqlens_q.is_none()) {
    options.varlen = Varlen{integer_view(cu_seqlens_q, "attention: cu_seqlens_q"),
                            integer_view(cu_seqlens_k, "attention: cu_seqlens_k"), static_cast<Packing>(packing)};
  }
  Framework framework(hooks, q, q_view.device);
  const Launch launch = framework.launch(attention_workspace_bytes(q_view, k_view, v_view, o_view, options));
  const nb::gil_scoped_release released;
  attention(q_view, k_view, v_view, o_view, options, launch);
}

}  // namespace

void bind_attention(nb::module_& module) {
  const nb::arg given;
  const auto optional = nb::arg().none();
  module.def("attention", run_attention, given, given, optional, given, given, given, optional, optional, optional,
             optional, given, given, given, given, given, given);
}

}  // namespace tileweft::python
