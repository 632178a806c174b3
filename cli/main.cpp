#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <new>
#include <string>
#include <vector>

#include "attention/problem.hpp"
#include "cli/commands.hpp"
#include "cli/flags.hpp"
#include "tileweft/error.hpp"

namespace tileweft::cli {
namespace {

const std::map<std::string, DType> dtypes{{"f16", DType::f16},  {"fp16", DType::f16},  {"float16", DType::f16},
                                          {"half", DType::f16}, {"bf16", DType::bf16}, {"bfloat16", DType::bf16},
                                          {"f32", DType::f32},  {"fp32", DType::f32},  {"float32", DType::f32},
                                          {"float", DType::f32}};

const std::map<std::string, harness::Layout> layouts{
    {"row", harness::Layout::row_major},          {"row-major", harness::Layout::row_major},
    {"col", harness::Layout::column_major},       {"column", harness::Layout::column_major},
    {"col-major", harness::Layout::column_major}, {"column-major", harness::Layout::column_major}};

const std::map<std::string, Strategy> strategies{
    {"auto", Strategy::automatic}, {"fused", Strategy::fused}, {"unfused", Strategy::unfused}};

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

void add_common_flags(CLI::App& command, CommonFlags& flags) {
  command.add_option("--device", flags.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  add_choice(command, "--dtype", flags.dtype, dtypes, "Of the operands: f16 or bf16 (default: the input's, or bf16)");
  add_choice(command, "--out-dtype", flags.out_dtype, dtypes, "f16, bf16 or f32 (default: as --dtype)");
  add_number(command, "--iterations", flags.iterations, 0, 1'000'000, "Timed samples (default 10); 0 only verifies");
  add_number(command, "--warmup-iterations", flags.warmup_iterations, 0, 1'000'000, "Untimed ones first (default 2)");
  add_number(command, "--seed", flags.seed, std::int64_t{0}, std::numeric_limits<std::int64_t>::max(),
             "Of the random data");
  add_number(command, "--eps", flags.eps, 0.0, 1.0,
             "A relative bound in place of ours; 0 demands equality, on integers");
  command.add_flag("--json", flags.json, "Print one JSON object");
  command.add_option("--input", flags.inputs, "FILE, or NAME=FILE:TENSOR (safetensors); may be repeated")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command.add_option("--output", flags.output, "Write the result to this safetensors file");
}

void add_product_flags(CLI::App& command, GemmFlags& flags) {
  constexpr std::int64_t zero = 0;
  constexpr float largest = std::numeric_limits<float>::max();
  add_number(command, "--m", flags.m, zero, detail::max_extent, "Rows of the result");
  add_number(command, "--n", flags.n, zero, detail::max_extent, "Columns of the result");
  add_number(command, "--k", flags.k, zero, detail::max_extent, "Terms in each sum");
  add_number(command, "--l", flags.l, zero, detail::max_extent, "Batches");
  add_number(command, "--alpha", flags.alpha, -largest, largest, "Default 1");
  add_number(command, "--beta", flags.beta, -largest, largest, "Default 0, or 1 if c is an input");
}

void add_gemm_flags(CLI::App& command, GemmFlags& flags) {
  add_product_flags(command, flags);
  add_choice(command, "--layout-a", flags.storage.a.layout, layouts, "row or column, of a as [M, K]");
  add_choice(command, "--layout-b", flags.storage.b.layout, layouts, "row or column, of b as [N, K]");
  add_choice(command, "--layout-d", flags.storage.d.layout, layouts, "row or column, of c and d");
  add_common_flags(command, flags.common);
}

void add_w4a16_flags(CLI::App& command, W4a16Flags& flags) {
  add_product_flags(command, flags.gemm);
  add_number(command, "--group-size", flags.group_size, std::int64_t{-1}, detail::max_extent,
             "Default 128; -1 is the whole row");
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

SlidingWindow parse_window(const std::string& text) {
  const std::size_t comma = text.find(',');
  if (comma == std::string::npos)
    throw CLI::ValidationError(fmt::format("--window is '{}', but must be LEFT,RIGHT, such as 1023,0", text));
  const auto side = [](const std::string& part) {
    return parse_number("a side of --window", CLI::detail::trim_copy(part), std::int64_t{-1}, detail::max_extent);
  };
  return {side(text.substr(0, comma)), side(text.substr(comma + 1))};
}

void add_attention_flags(CLI::App& command, AttentionFlags& flags) {
  constexpr std::int64_t zero = 0;
  constexpr std::int64_t widest = detail::max_head_size;
  constexpr float largest = std::numeric_limits<float>::max();
  AttentionOptions& options = flags.options;
  add_number(command, "--batch", flags.batch, zero, detail::max_extent, "Sequences");
  add_number(command, "--num-heads-q", flags.heads_q, zero, detail::max_extent, "Heads of q and o (default 16)");
  add_number(command, "--num-heads-kv", flags.heads_kv, zero, detail::max_extent, "Heads of k and v (default: as q)");
  add_number(command, "--seq-len-qo", flags.length_q, zero, detail::max_extent, "Queries in a sequence (default 512)");
  add_number(command, "--seq-len-kv", flags.length_kv, zero, detail::max_extent, "Keys in one (default: as queries)");
  add_number(command, "--head-size-vo", flags.size_vo, zero, widest, "Of v and o (default 128)");
  add_number(command, "--head-size-qk", flags.size_qk, zero, widest, "Of q and k (default: as v)");
  command.add_flag("--is-causal", options.causal, "Hide the keys after a query's own position");
  command.add_flag("--varlen", flags.varlen, "Draw each length from a half to one and a half times the given one");
  command.add_flag("--sinks", flags.sinks, "Give each head a random sink");
  add_choice(command, "--scheduler", options.scheduler, scheduler_names(), "auto, individual or persistent");
  add_number(command, "--scale", options.scale, -largest, largest, "Default: 1 / sqrt(the head size of q)");
  add_number(command, "--softcap", options.softcap, 0.0F, largest, "Default 0: none");
  command
      .add_option_function<std::string>(
          "--window", [&options](const std::string& text) { options.window = parse_window(text); },
          "Keys seen on each side of a query's own position; -1 is all")
      ->type_name("LEFT,RIGHT");
  add_choice(command, "--anchor", options.anchor, anchors, "bottom-right (default) or top-left");
  add_choice(command, "--layout", flags.heads_outside, head_layouts, "bshd (default) or bhsd, in memory");
  add_common_flags(command, flags.common);
}

/// Takes one number for both axes, or one for each.
void add_pair(CLI::App& command, const std::string& name, std::int64_t least,
              const std::function<void(HeightWidth)>& assign, const std::string& help) {
  const auto parse = [=](const std::string& text) {
    const std::size_t comma = text.find(',');
    const auto number = [&](const std::string& part) {
      return parse_number(name, CLI::detail::trim_copy(part), least, detail::max_extent);
    };
    assign({number(text.substr(0, comma)), number(text.substr(comma + 1))});
  };
  command.add_option_function<std::string>(name, parse, help)->type_name("H[,W]");
}

void add_wgrad_flags(CLI::App& command, WgradFlags& flags) {
  constexpr float largest = std::numeric_limits<float>::max();
  constexpr std::array helps{"Images",
                             "Their height",
                             "Their width",
                             "Their channels",
                             "Filters",
                             "Their height (default 3)",
                             "Their width (default 3)"};
  WgradOptions& options = flags.options;
  for (std::size_t i = 0; i < flags.sizes.size(); ++i)
    add_number(command, std::string("--") + wgrad_size_names.at(i), flags.sizes.at(i), std::int64_t{i == 0 ? 0 : 1},
               detail::max_extent, helps.at(i));
  add_pair(command, "--stride", 1, [&](HeightWidth pair) { options.stride = pair; }, "Default 1");
  add_pair(command, "--padding", 0, [&](HeightWidth pair) { flags.padding = pair; }, "Default: half the filter");
  add_pair(
      command, "--padding-after", 0, [&](HeightWidth pair) { options.padding_after = pair; }, "Default: as --padding");
  add_pair(command, "--dilation", 1, [&](HeightWidth pair) { options.dilation = pair; }, "Default 1");
  add_number(command, "--groups", options.groups, std::int64_t{1}, detail::max_extent, "Default 1");
  add_number(command, "--alpha", options.alpha, -largest, largest, "Default 1");
  add_number(command, "--beta", flags.beta, -largest, largest, "Default 0, or 1 if c is an input");
  add_number(command, "--split-k-slices", options.split_k_slices, std::int64_t{0}, detail::max_extent,
             "Default 0: the plan chooses");
  command.add_flag("--benchmark", flags.benchmark,
                   "Run ResNet-50's layers at batch 34 and 408 (or --n), and print CSV");
  command.add_flag("--save-workspace", flags.save_workspace, "Write all the tensors to wgrad-SIZES.safetensors");
  command.add_option("--tag", flags.tag, "A label for the report");
  command.add_flag("--ref-check,--perf-check")->description("Accepted; both are done by default");
  add_common_flags(command, flags.common);
}

void add_rank_flags(CLI::App& command, RankFlags& flags) {
  add_number(command, "--ranks,--num-ranks", flags.ranks, 1, 256, "Default: one for each GPU, and at least 2");
  add_choice(command, "--schedule", flags.schedule, schedule_names(),
             "all-gather-a (default), all-gather-b, reduce-scatter-a or reduce-scatter-b");
  add_choice(command, "--strategy", flags.strategy, strategies, "auto, fused or unfused");
  command.add_flag("--f32-partials", flags.f32_partials, "Send a reduce-scatter's partial products in fp32");
  command.add_flag("--validate,--benchmark")->description("Accepted; both are done by default");
}

/// In reverse, as the parser takes them, and with `_` in a flag's name read as `-`.
std::vector<std::string> normalized(std::span<char*> given) {
  std::vector<std::string> arguments(given.rbegin(), given.rend());
  for (std::string& argument : arguments) {
    if (argument.starts_with("--")) std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  return arguments;
}

int dispatch(std::span<char*> given) {
  CLI::App app("Runs one of Tileweft's operations, verifies it and times it.", "tileweft");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.set_version_flag("--version", TILEWEFT_VERSION);
  app.require_subcommand(0, 1);

  GemmFlags gemm_flags;
  RankFlags rank_flags;
  CLI::App& info = *app.add_subcommand("info", "List the devices, their peer access and the kernels built");
  info.add_flag("--json", gemm_flags.common.json, "Print one JSON object");
  CLI::App& gemm = *app.add_subcommand("gemm", "d = alpha * a * b^T + beta * c + bias");
  add_gemm_flags(gemm, gemm_flags);
  CLI::App& dist_gemm = *app.add_subcommand("dist-gemm", "The same across ranks, which may share a GPU");
  add_rank_flags(dist_gemm, rank_flags);
  add_gemm_flags(dist_gemm, gemm_flags);
  AttentionFlags attention_flags;
  CLI::App& attention = *app.add_subcommand("attention", "o = softmax(scale * q * k^T) * v");
  add_attention_flags(attention, attention_flags);
  W4a16Flags w4a16_flags;
  CLI::App& w4a16 = *app.add_subcommand("w4a16", "y = alpha * x * W^T + beta * c + bias, with W in 4 bits");
  add_w4a16_flags(w4a16, w4a16_flags);
  WgradFlags wgrad_flags;
  CLI::App& wgrad = *app.add_subcommand("wgrad", "The gradient of a convolution's weight");
  add_wgrad_flags(wgrad, wgrad_flags);

  try {
    app.parse(normalized(given));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (info.parsed()) return run_info(gemm_flags.common.json);
  if (gemm.parsed()) return run_gemm(gemm_flags, std::nullopt);
  if (dist_gemm.parsed()) return run_gemm(gemm_flags, rank_flags);
  if (attention.parsed()) return run_attention(attention_flags);
  if (w4a16.parsed()) return run_w4a16(w4a16_flags);
  if (wgrad.parsed()) return run_wgrad(wgrad_flags);
  throw CLI::ValidationError("name a command: info, gemm, dist-gemm, attention, w4a16 or wgrad (--help says more)");
}

int complain(std::string message, int status) {
  std::ranges::replace(message, '\n', ' ');
  std::fputs(("tileweft: " + message + "\n").c_str(), stderr);
  return status;
}

}  // namespace
}  // namespace tileweft::cli

int main(int argc, char** argv) {
  using namespace tileweft;
  using namespace tileweft::cli;
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread so far.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // So that up to 32 ranks can share a GPU.
  ::setenv("TILEWEFT_TIMEOUT", "30", 0);
  // NOLINTEND(concurrency-mt-unsafe)
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size then fails the write, which tidies up after itself.
  try {
    return dispatch(std::span(argv, argc).subspan(1));
  } catch (const CLI::Error& error) {
    return complain(error.what(), exit_bad_input);
  } catch (const Error& error) {
    const bool while_running = error.kind() == ErrorKind::world_failed || error.kind() == ErrorKind::driver;
    return complain(error.what(), while_running ? exit_failed : exit_bad_input);
  } catch (const std::bad_alloc&) {
    return complain("too little host memory", exit_bad_input);
  } catch (const std::exception& error) {
    return complain(error.what(), exit_failed);
  }
}
