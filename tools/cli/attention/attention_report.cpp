#include "tools/cli/attention/attention_report.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/text.hpp"
#include "tools/cli/commands.hpp"

namespace tileweft::cli {
namespace {

using detail::name_of;
using harness::AttentionSpec;

void add_problem(Report& report, const char* command, const AttentionSpec& spec) {
  const auto length_text = [&](const AttentionSpec::Side& side) {
    const std::vector<int> lengths = lengths_of(side);
    if (lengths.empty()) return std::to_string(side.length);
    const auto [least, most] = std::ranges::minmax(lengths);
    return least == most ? std::to_string(least) : fmt::format("{}..{}", least, most);
  };
  const auto length_fact = [&](const AttentionSpec::Side& side) {
    return spec.is_varlen() ? Report::Json(lengths_of(side)) : Report::Json(side.length);
  };
  report.add(command,
             fmt::format("B={} Hq={} Hkv={} Sq={} Skv={} Dqk={} Dvo={}, {} -> {}", spec.batch, spec.queries.heads,
                         spec.keys.heads, length_text(spec.queries), length_text(spec.keys), spec.qk_size, spec.vo_size,
                         name_of(spec.dtype), name_of(spec.out_dtype)),
             {{"command", command},
              {"batch", spec.batch},
              {"num_heads_q", spec.queries.heads},
              {"num_heads_kv", spec.keys.heads},
              {"seq_len_qo", length_fact(spec.queries)},
              {"seq_len_kv", length_fact(spec.keys)},
              {"head_size_qk", spec.qk_size},
              {"head_size_vo", spec.vo_size},
              {"dtype", name_of(spec.dtype)},
              {"out_dtype", name_of(spec.out_dtype)}});
}

void add_options(Report& report, const harness::AttentionData& data) {
  const AttentionOptions& options = data.spec.options;
  const float scale = data.problem().scale;
  const char* anchor = options.anchor == Anchor::top_left ? "top-left" : "bottom-right";
  const auto [left, right] = options.window;
  const std::string scheduler = name_in(scheduler_names(), options.scheduler);
  report.add("options",
             fmt::format("causal={} window={},{} anchor={} scale={:.6g} softcap={} sinks={} scheduler={}",
                         options.causal, left, right, anchor, scale, options.softcap, data.spec.has_sinks, scheduler),
             {{"is_causal", options.causal},
              {"window", {left, right}},
              {"anchor", anchor},
              {"scale", scale},
              {"softcap", options.softcap},
              {"sinks", data.spec.has_sinks},
              {"scheduler", scheduler}});
}

}  // namespace

void add_attention(Report& report, const char* command, const harness::AttentionData& data) {
  add_problem(report, command, data.spec);
  add_options(report, data);
}

}  // namespace tileweft::cli
