#include "tileweft/decode.hpp"

#include "python/native/bindings.hpp"
#include "python/native/options.hpp"
#include "python/native/views.hpp"
#include "python/native/world.hpp"

namespace tileweft::python {
namespace {

DecodeOptions decode_options(OptionsHandle values) {
  OptionReader given("decode", values);
  DecodeOptions options{.cache_seqlens = given.tensor<"cache_seqlens">(integer_view),
                        .block_table = given.tensor<"block_table">(integer_view),
                        .cu_seqlens_q = given.tensor<"cu_seqlens_q">(integer_view)};
  read_scores(given, options);
  given.read<"appended">(options.appended);
  given.read<"constant_lists">(options.constant_lists);
  given.finish();
  return options;
}

void run_decode(HooksHandle hooks, const WorldHolder* holder, int sm_limit, bool only_checks, TensorHandle o,
                TensorHandle lse, TensorHandle q, TensorHandle k, TensorHandle v, OptionsHandle values) {
  const Tensor q_view = operand_view(q, "decode: q");
  const Tensor k_view = operand_view(k, "decode: k");
  const Tensor v_view = operand_view(v, "decode: v");
  const Tensor o_view = view_of(o, "decode: out");
  DecodeOptions options = decode_options(values);
  options.lse = optional_view(lse, "decode: lse");
  if (holder != nullptr) {
    RankCall call(hooks, *holder, sm_limit, q);
    const std::size_t bytes = decode_workspace_bytes(call.world(), q_view, k_view, v_view, o_view, options);
    if (only_checks) return;
    return call.run(
        [&](World& world, const Launch& launch) { decode(world, q_view, k_view, v_view, o_view, options, launch); },
        bytes);
  }
  const std::size_t bytes = decode_workspace_bytes(q_view, k_view, v_view, o_view, options);
  if (only_checks) return;
  Framework framework(hooks, q, q_view.device);
  const Launch launch = framework.launch(bytes);
  const nb::gil_scoped_release released;
  decode(q_view, k_view, v_view, o_view, options, launch);
}

void run_append(HooksHandle hooks, TensorHandle k, TensorHandle v, TensorHandle new_k, TensorHandle new_v,
                TensorHandle cache_seqlens, TensorHandle block_table, int sm_limit) {
  const Tensor k_view = operand_view(k, "append_to_cache: k");
  Launch launch = Framework(hooks, k, k_view.device).launch(0);
  launch.sm_limit = sm_limit;
  append_to_cache(operand_view(new_k, "append_to_cache: new_k"), operand_view(new_v, "append_to_cache: new_v"),
                  integer_view(cache_seqlens, "append_to_cache: cache_seqlens"), k_view,
                  operand_view(v, "append_to_cache: v"),
                  {optional_view(block_table, "append_to_cache: block_table", integer_view)}, launch);
}

/// From a `tileweft.Rotary`.
Rotary rotary_of(nb::handle rotary) {
  const auto norm = [](nb::handle given, const char* name) {
    return given.is_none() ? std::nullopt : std::optional(norm_of(given, name));
  };
  return {.cos = view_of(rotary[0], "rotary: cos"),
          .sin = view_of(rotary[1], "rotary: sin"),
          .size = nb::cast<std::optional<std::int64_t>>(rotary[2]),
          .interleaved = nb::cast<bool>(rotary[3]),
          .q_norm = norm(rotary[4], "rotary: q_norm"),
          .k_norm = norm(rotary[5], "rotary: k_norm")};
}

void run_rotate(HooksHandle hooks, TensorHandle q, TensorHandle k, nb::handle rotary, TensorHandle rotated_q,
                TensorHandle rotated_k) {
  const Tensor q_view = operand_view(q, "rotate: q");
  rotate(q_view, operand_view(k, "rotate: k"), rotary_of(rotary), operand_view(rotated_q, "rotate: q"),
         operand_view(rotated_k, "rotate: k"), Framework(hooks, q, q_view.device).launch(0));
}

void run_append_and_decode(HooksHandle hooks, TensorHandle o, TensorHandle lse, TensorHandle q, TensorHandle k,
                           TensorHandle v, OptionsHandle values, TensorHandle new_k, TensorHandle new_v,
                           nb::handle rotary) {
  const NewTokens tokens{operand_view(q, "decode: q"), operand_view(new_k, "decode: new_k"),
                         operand_view(new_v, "decode: new_v"), rotary_of(rotary)};
  const Tensor k_view = operand_view(k, "decode: k");
  const Tensor v_view = operand_view(v, "decode: v");
  const Tensor o_view = view_of(o, "decode: out");
  DecodeOptions options = decode_options(values);
  options.lse = optional_view(lse, "decode: lse");
  Framework framework(hooks, q, tokens.q.device);
  const Launch launch = framework.launch(append_and_decode_workspace_bytes(tokens, k_view, v_view, o_view, options));
  const nb::gil_scoped_release released;
  append_and_decode(tokens, k_view, v_view, o_view, options, launch);
}

void run_merge(HooksHandle hooks, TensorHandle o, TensorHandle lse, TensorHandle outputs, TensorHandle lses) {
  const Tensor o_view = view_of(o, "merge_attention: out");
  merge_attention(view_of(outputs, "merge_attention: outputs"), view_of(lses, "merge_attention: lses"), o_view,
                  {view_of(lse, "merge_attention: lse")}, Framework(hooks, o, o_view.device).launch(0));
}

}  // namespace

void bind_decode(nb::module_& module) {
  module.def("decode", run_decode, "hooks"_a, "world"_a.none(), "sm_limit"_a, "only_checks"_a, "o"_a, "lse"_a.none(),
             "q"_a, "k"_a, "v"_a, "options"_a, "`decode`, or with `only_checks` the errors that it would raise.");
  module.def("append_to_cache", run_append, "hooks"_a, "k"_a, "v"_a, "new_k"_a, "new_v"_a, "cache_seqlens"_a,
             "block_table"_a.none(), "sm_limit"_a);
  module.def("rotate", run_rotate);
  module.def("append_and_decode", run_append_and_decode, "hooks"_a, "o"_a, "lse"_a.none(), "q"_a, "k"_a, "v"_a,
             "options"_a, "new_k"_a, "new_v"_a, "rotary"_a);
  module.def("merge_attention", run_merge);
}

}  // namespace tileweft::python
