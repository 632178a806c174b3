#include "tools/cli/command_flags.hpp"

#include "attention/common/problem.hpp"
#include "distributed/common/route.hpp"
#include "tileweft/moe.hpp"
#include "tools/cli/flags.hpp"

namespace tileweft::cli {
namespace {

using detail::max_extent;

constexpr float largest = std::numeric_limits<float>::max();

const std::map<std::string, DType> dtypes{{"f16", DType::f16},  {"fp16", DType::f16},  {"float16", DType::f16},
                                          {"half", DType::f16}, {"bf16", DType::bf16}, {"bfloat16", DType::bf16},
                                          {"f32", DType::f32},  {"fp32", DType::f32},  {"float32", DType::f32},
                                          {"float", DType::f32}};

const std::map<std::string, harness::Layout> layouts{
    {"row", harness::Layout::row_major},          {"row-major", harness::Layout::row_major},
    {"col", harness::Layout::column_major},       {"column", harness::Layout::column_major},
    {"col-major", harness::Layout::column_major}, {"column-major", harness::Layout::column_major}};

const std::map<std::string, Anchor> anchors{{"bottom-right", Anchor::bottom_right}, {"top-left", Anchor::top_left}};

const std::map<std::string, bool> head_layouts{{"bshd", false}, {"bhsd", true}};

const std::map<std::string, harness::Zeros> zeros{{"symmetric", harness::Zeros::symmetric},
                                                  {"integer", harness::Zeros::integers},
                                                  {"float", harness::Zeros::fractions}};

const std::map<std::string, GptqZeros> gptq_zeros{{"auto", GptqZeros::automatic},
                                                  {"borrow", GptqZeros::borrow},
                                                  {"wrap", GptqZeros::wrap},
                                                  {"add-one", GptqZeros::add_one},
                                                  {"as-stored", GptqZeros::as_stored}};

const std::map<std::string, harness::WeightSplit> splits{{"columns", harness::WeightSplit::columns},
                                                         {"rows", harness::WeightSplit::rows}};

void add_run_flags(CLI::App& command, CommonFlags& flags,
                   const std::string& iterations = "Timed samples (default 10); 0 only verifies") {
  command.add_option("--device", flags.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  add_number(command, "--iterations", flags.iterations, 0, 1'000'000, iterations);
  add_number(command, "--warmup-iterations", flags.warmup_iterations, 0, 1'000'000,
             "Untimed samples first (default 2)");
  command.add_flag("--json", flags.json, "Print one JSON object");
}

void add_seed(CLI::App& command, CommonFlags& flags) {
  add_number(command, "--seed", flags.seed, 0, std::numeric_limits<std::int64_t>::max(), "Of the random data");
}

void add_common_flags(CLI::App& command, CommonFlags& flags, bool is_dense_gemm = false) {
  add_run_flags(command, flags);
  std::map operand_types = dtypes;
  std::map result_types = dtypes;
  if (is_dense_gemm) {
    operand_types.insert({{"i8", DType::i8}, {"int8", DType::i8}});
    result_types.insert({{"i32", DType::i32}, {"int32", DType::i32}});
  }
  add_choice(command, "--dtype", flags.dtype, operand_types,
             fmt::format("Of the operands: {} (default: the input's, or bf16)",
                         is_dense_gemm ? "f16, bf16, f32 or i8" : "f16 or bf16"));
  add_choice(
      command, "--out-dtype", flags.out_dtype, result_types,
      fmt::format("f16, bf16 or f32 (default: as --dtype){}", is_dense_gemm ? ", or i32 (the default for i8)" : ""));
  add_seed(command, flags);
  add_number(command, "--eps", flags.eps, 0.0, 1.0,
             "A relative bound in place of ours; 0 demands equality, on integers");
  command.add_option("--input", flags.inputs, "FILE, or NAME=FILE:TENSOR (safetensors); may be repeated")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command.add_option("--output", flags.output, "Write the result to this safetensors file");
}

void add_product_flags(CLI::App& command, GemmFlags& flags) {
  add_number(command, "--m", flags.m, 0, max_extent, "Rows of the result");
  add_number(command, "--n", flags.n, 0, max_extent, "Columns of the result");
  add_number(command, "--k", flags.k, 0, max_extent, "Terms in each sum");
  add_number(command, "--l", flags.l, 0, max_extent, "Batches");
  add_number(command, "--alpha", flags.alpha, -largest, largest, "Default 1");
  add_number(command, "--beta", flags.beta, -largest, largest, "Default 0, or 1 if c is an input");
}

SlidingWindow parse_window(const std::string& text) {
  const std::size_t comma = text.find(',');
  if (comma == std::string::npos)
    throw CLI::ValidationError(fmt::format("--window is '{}', but must be LEFT,RIGHT, such as 1023,0", text));
  const auto side = [](const std::string& part) {
    return parse_number("a side of --window", CLI::detail::trim_copy(part), std::int64_t{-1}, max_extent);
  };
  return {side(text.substr(0, comma)), side(text.substr(comma + 1))};
}

/// Takes one number for both axes, or one for each.
template <class Target>
void add_pair(CLI::App& command, const std::string& name, Target& target, std::int64_t least, const std::string& help) {
  const auto parse = [=, &target](const std::string& text) {
    const std::size_t comma = text.find(',');
    const auto number = [&](const std::string& part) {
      return parse_number(name, CLI::detail::trim_copy(part), least, max_extent);
    };
    target = HeightWidth{number(text.substr(0, comma)), number(text.substr(comma + 1))};
  };
  command.add_option_function<std::string>(name, parse, help)->type_name("H[,W]");
}

/// Takes a suffix too, such as 16K or 16KiB.
void add_bytes(CLI::App& command, std::optional<std::int64_t>& bytes, std::int64_t least, const std::string& help) {
  const auto parse = [&bytes, least](const std::string& text) {
    constexpr std::int64_t most = std::int64_t{1} << 35;
    const std::size_t digits = std::min(text.find_first_not_of("+0123456789"), text.size());
    const std::map<std::string, int> shifts{{"", 0},   {"b", 0},    {"k", 10}, {"kib", 10},
                                            {"m", 20}, {"mib", 20}, {"g", 30}, {"gib", 30}};
    const auto shift = shifts.find(CLI::detail::to_lower(text.substr(digits)));
    if (digits == 0 || shift == shifts.end())
      throw CLI::ValidationError(
          fmt::format("--bytes is '{}', but must be a whole number, or one of K, M or G, such as 16K", text));
    bytes = parse_number("--bytes", text.substr(0, digits), ((least - 1) >> shift->second) + 1, most >> shift->second)
            << shift->second;
  };
  command.add_option_function<std::string>("--bytes", parse, help)->type_name("INT[K|M|G]");
}

/// Those that attention and decode share. The texts give their defaults.
void add_head_flags(CLI::App& command, AttentionFlags& flags, const std::array<std::string, 4>& defaults) {
  constexpr std::int64_t widest = detail::attention::max_head_size;
  AttentionOptions& options = flags.options;
  add_number(command, "--batch", flags.batch, 0, max_extent, "Sequences");
  add_number(command, "--num-heads-q", flags.heads_q, 0, max_extent, "Heads of q and o (default " + defaults[0] + ")");
  add_number(command, "--num-heads-kv", flags.heads_kv, 0, max_extent,
             "Heads of k and v (default " + defaults[1] + ")");
  add_number(command, "--seq-len-qo", flags.length_q, 0, max_extent,
             "Queries in a sequence (default " + defaults[2] + ")");
  add_number(command, "--seq-len-kv", flags.length_kv, 0, max_extent, "Keys in one (default " + defaults[3] + ")");
  add_number(command, "--head-size-vo", flags.size_vo, 0, widest, "Of v and o (default 128)");
  add_number(command, "--head-size-qk", flags.size_qk, 0, widest, "Of q and k (default: as v)");
  command.add_flag("--is-causal", options.causal, "Hide the keys after a query's own position");
  command.add_flag("--varlen", flags.varlen, "Draw each length from a half to one and a half times the given one");
  command.add_flag("--sinks", flags.sinks, "Give each head a random sink");
  add_number(command, "--scale", options.scale, -largest, largest, "Default: 1 / sqrt(the head size of q)");
  add_number(command, "--softcap", options.softcap, 0.0F, largest, "Default 0: none");
  command
      .add_option_function<std::string>(
          "--window", [&options](const std::string& text) { options.window = parse_window(text); },
          "Keys seen on each side of a query's own position; -1 is all")
      ->type_name("LEFT,RIGHT");
  add_choice(command, "--layout", flags.heads_outside, head_layouts, "bshd (default) or bhsd, in memory");
  add_common_flags(command, flags.common);
}

}  // namespace

void add_gemm_flags(CLI::App& command, GemmFlags& flags) {
  add_product_flags(command, flags);
  add_choice(command, "--layout-a", flags.storage.a.layout, layouts, "row or column, of a as [M, K]");
  add_choice(command, "--layout-b", flags.storage.b.layout, layouts, "row or column, of b as [N, K]");
  add_choice(command, "--layout-d", flags.storage.d.layout, layouts, "row or column, of c and d");
  command.add_flag("--allow-tf32", flags.allow_tf32, "Let a GPU round f32 operands to TF32");
  add_common_flags(command, flags.common, true);
}

void add_activation_flag(CLI::App& command, GemmFlags& flags) {
  std::map<std::string, Activation> activations;
  for (const char* name : activation_names) activations.emplace(name, static_cast<Activation>(activations.size()));
  add_choice(command, "--activation", flags.activation, activations,
             fmt::format("Applied last: {}", fmt::join(activation_names, ", ")));
}

void add_w4a16_flags(CLI::App& command, W4a16Flags& flags) {
  add_product_flags(command, flags.gemm);
  add_activation_flag(command, flags.gemm);
  add_number(command, "--group-size", flags.group_size, -1, max_extent, "Default 128; -1 is the whole row");
  add_choice(command, "--zeros", flags.zeros, zeros, "Of a random weight: symmetric (default), integer or float");
  command.add_flag("--act-order", flags.act_order, "Shuffle a random weight's groups");
  CLI::Option* checkpoint =
      command.add_option("--checkpoint", flags.checkpoint, "A folder of GPTQ, AWQ or compressed-tensors weights");
  command.add_option("--layer", flags.layer, "Its layer to run; without this they are listed")->needs(checkpoint);
  add_choice(command, "--gptq-zeros", flags.gptq_zeros, gptq_zeros,
             "For GPTQ v1: auto, borrow, wrap, add-one or as-stored");
  add_number(command, "--ranks,--num-ranks", flags.ranks, 1, 256,
             "Shards, which run in turn on one device (default 1)");
  add_choice(command, "--split", flags.split, splits, "columns (N, the default) or rows (K)");
  command.add_flag("--validate,--benchmark")->description("Accepted; both are done by default");
  add_common_flags(command, flags.gemm.common);
}

void add_attention_flags(CLI::App& command, AttentionFlags& flags) {
  add_head_flags(command, flags, {"16", "as q", "512", "as queries"});
  add_choice(command, "--scheduler", flags.options.scheduler, scheduler_names(), "auto, individual or persistent");
  add_choice(command, "--anchor", flags.options.anchor, anchors, "bottom-right (default) or top-left");
}

void add_decode_flags(CLI::App& command, DecodeFlags& flags) {
  add_head_flags(command, flags.attention, {"4 for each of k", "8, or as --num-heads-q", "1", "4096, over all ranks"});
  add_number(command, "--page-size", flags.page_size, 1, max_extent,
             "Keys in each of the shuffled pages (default: a contiguous cache)");
}

void add_wgrad_flags(CLI::App& command, WgradFlags& flags) {
  constexpr std::array helps{"Images",
                             "Their height",
                             "Their width",
                             "Their channels",
                             "Filters",
                             "Their height (default 3)",
                             "Their width (default 3)"};
  WgradOptions& options = flags.options;
  for (std::size_t i = 0; i < flags.sizes.size(); ++i)
    add_number(command, std::string("--") + wgrad_size_names.at(i), flags.sizes.at(i), i == 0 ? 0 : 1, max_extent,
               helps.at(i));
  add_pair(command, "--stride", options.stride, 1, "Default 1");
  add_pair(command, "--padding", flags.padding, 0, "Default: half the filter");
  add_pair(command, "--padding-after", options.padding_after, 0, "Default: as --padding");
  add_pair(command, "--dilation", options.dilation, 1, "Default 1");
  add_number(command, "--groups", options.groups, 1, max_extent, "Default 1");
  add_number(command, "--alpha", options.alpha, -largest, largest, "Default 1");
  add_number(command, "--beta", flags.beta, -largest, largest, "Default 0, or 1 if c is an input");
  add_number(command, "--split-k-slices", options.split_k_slices, 0, max_extent, "Default 0: the plan chooses");
  command.add_flag("--benchmark", flags.benchmark,
                   "Run ResNet-50's layers at batch 34 and 408 (or --n), and print CSV");
  command.add_flag("--save-workspace", flags.save_workspace, "Write all the tensors to wgrad-SIZES.safetensors");
  command.add_option("--tag", flags.tag, "A label for the report");
  command.add_flag("--ref-check,--perf-check")->description("Accepted; both are done by default");
  add_common_flags(command, flags.common);
}

void add_moe_flags(CLI::App& command, MoeFlags& flags) {
  constexpr std::int64_t most_features = 1 << 20;
  add_number(command, "--tokens", flags.tokens, 0, 1 << 24, "Default 128");
  add_number(command, "--hidden", flags.hidden, 1, most_features, "A token's elements");
  add_number(command, "--intermediate", flags.intermediate, 1, most_features, "An expert's hidden features");
  add_number(command, "--experts", flags.experts, 1, max_experts, "Default 128 on a GPU, and 8 on the CPU");
  add_number(command, "--top-k", flags.top_k, 1, 32, "The experts of each token");
  CLI::Option* mxfp4 = command.add_flag("--mxfp4", flags.mxfp4, "Weights in MXFP4");
  add_number(command, "--group-size", flags.group_size, 1, most_features,
             "Weights of 4 bits, with groups of this size");
  mxfp4->excludes("--group-size");
  command.add_flag("--gpt-oss", flags.gpt_oss, "gpt-oss's biases and clamped gate");
  add_number(command, "--skew", flags.skew, 0.0F, 100.0F, "How much the router favours some experts (default 0)");
  add_choice(command, "--dtype", flags.common.dtype, dtypes, "f16 or bf16 (default bf16)");
  add_run_flags(command, flags.common);
  add_seed(command, flags.common);
}

void add_team_flags(CLI::App& command, TeamFlags& flags) {
  add_number(command, "--ranks,--num-ranks", flags.ranks, 1, 256,
             "Default: the launcher's; or for decode 1, and otherwise one for each GPU and at least 2");
  command.add_flag("--processes", flags.processes, "Start a process for each rank, not a thread");
  add_choice(command, "--link", flags.link, std::map<std::string, Link>{{"direct", Link::direct}, {"host", Link::host}},
             "direct, or host: the heaps are in pinned host memory");
  command.add_flag("--validate,--benchmark")->description("Accepted; both are done by default");
}

void add_rank_flags(CLI::App& command, RankFlags& flags) {
  add_choice(command, "--schedule", flags.schedule, schedule_names(),
             "all-gather-a (default), all-gather-b, all-gather-k, reduce-scatter-a, reduce-scatter-b, all-reduce or "
             "all-scatter");
  std::map<std::string, Strategy> strategies;
  for (int number = 0; number <= static_cast<int>(Strategy::push); ++number)
    strategies.emplace(detail::name_of(static_cast<Strategy>(number)), static_cast<Strategy>(number));
  add_choice(
      command, "--strategy", flags.strategy, strategies,
      "auto or unfused; fused; for all-gather-k, pull or push; for all-reduce, atomic, one-shot or two-shot; for "
      "all-scatter, also specialized, producer-consumer or bulk-synchronous");
  command.add_flag("--f32-partials", flags.f32_partials, "Send the terms of a bf16 sum in fp32 too");
  command.add_option("--trace", flags.trace, "Write a timeline of one call to this file, for Perfetto");
}

void add_remote_flags(CLI::App& command, RemoteFlags& flags, CommonFlags& common) {
  using harness::Addend;
  std::map<std::string, Addend> addends{
      {"i32", Addend::i32}, {"int32", Addend::i32}, {"i64", Addend::i64}, {"int64", Addend::i64}};
  for (const auto& [name, dtype] : dtypes)
    addends.emplace(name, std::array{Addend::f16, Addend::bf16, Addend::f32}.at(static_cast<int>(dtype)));
  add_choice(command, "pattern", flags.pattern, pattern_names(),
             "load, store, all-load, all-store, atomic-add, atomic-xchg or message")
      ->required();
  add_bytes(command, flags.bytes, 4096, "That a rank moves at a time (default 256M on a GPU)");
  add_choice(command, "--dtype", flags.addend, addends, "Of atomic-add: f16 (default), bf16, f32, i32 or i64");
  add_run_flags(command, common);
}

void add_collective_flags(CLI::App& command, CollectiveFlags& flags, CommonFlags& common) {
  using enum AllReduceAlgorithm;
  add_choice(command, "operation", flags.operation, collective_names(),
             "all-reduce, all-gather, reduce-scatter, broadcast or barrier")
      ->required();
  add_bytes(command, flags.bytes, 0, "Of the whole tensor (default: a range of sizes)");
  add_choice(
      command, "--algorithm", flags.algorithm,
      std::map<std::string, AllReduceAlgorithm>{{"auto", automatic}, {"one-shot", one_shot}, {"two-shot", two_shot}},
      "Of all-reduce: auto, one-shot or two-shot");
  add_choice(command, "--dtype", common.dtype, dtypes, "f16, bf16 (default) or f32");
  add_run_flags(command, common);
  add_seed(command, common);
}

void add_selftest_flags(CLI::App& command, CommonFlags& common) {
  add_run_flags(command, common, "The most rounds of each part (default 10); time limits them too");
  add_seed(command, common);
}

}  // namespace tileweft::cli
