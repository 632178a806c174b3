#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <string>
#include <vector>

#include "tileweft/error.hpp"
#include "tools/cli/comm/spawn.hpp"
#include "tools/cli/comm/team.hpp"
#include "tools/cli/command_flags.hpp"

namespace tileweft::cli {
namespace {

/// In reverse, as the parser takes them, and with `_` in a flag's name read as `-`.
std::vector<std::string> normalized(std::span<char*> given) {
  std::vector<std::string> arguments(given.rbegin(), given.rend());
  for (std::string& argument : arguments) {
    if (argument.starts_with("--")) std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  return arguments;
}

int dispatch(std::span<char*> command_line) {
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
  add_activation_flag(gemm, gemm_flags);
  CLI::App& dist_gemm = *app.add_subcommand("dist-gemm", "The same across ranks, which may share a GPU");
  add_rank_flags(dist_gemm, rank_flags);
  add_gemm_flags(dist_gemm, gemm_flags);
  AttentionFlags attention_flags;
  CLI::App& attention = *app.add_subcommand("attention", "o = softmax(scale * q * k^T) * v");
  add_attention_flags(attention, attention_flags);
  DecodeFlags decode_flags;
  CLI::App& decode = *app.add_subcommand("decode", "The same over a cache, which may be paged and split among ranks");
  add_decode_flags(decode, decode_flags);
  W4a16Flags w4a16_flags;
  CLI::App& w4a16 = *app.add_subcommand("w4a16", "y = alpha * x * W^T + beta * c + bias, with W in 4 bits");
  add_w4a16_flags(w4a16, w4a16_flags);
  WgradFlags wgrad_flags;
  CLI::App& wgrad = *app.add_subcommand("wgrad", "The gradient of a convolution's weight");
  add_wgrad_flags(wgrad, wgrad_flags);
  MoeFlags moe_flags;
  CLI::App& moe = *app.add_subcommand("moe", "A mixture of experts, with its routing");
  add_moe_flags(moe, moe_flags);

  RemoteFlags remote_flags;
  CollectiveFlags collective_flags;
  CommonFlags& common = gemm_flags.common;
  CLI::App& remote = *app.add_subcommand("remote", "A table of the rates of loads, stores or atomics between ranks");
  add_remote_flags(remote, remote_flags, common);
  CLI::App& collective = *app.add_subcommand("collective", "The latency and bandwidth of a collective");
  add_collective_flags(collective, collective_flags, common);
  CLI::App& selftest =
      *app.add_subcommand("selftest", "Stress the collectives and schedules on this machine, in under a minute");
  add_selftest_flags(selftest, common);
  CLI::App& doctor = *app.add_subcommand(
      "doctor", "One report to send us: versions, the path between each two ranks, the self-test and a benchmark");
  add_selftest_flags(doctor, common);
  TeamFlags team_flags;
  for (CLI::App* across_ranks : {&dist_gemm, &decode, &remote, &collective, &selftest, &doctor})
    add_team_flags(*across_ranks, team_flags);

  try {
    app.parse(normalized(command_line.subspan(1)));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (info.parsed()) return run_info(gemm_flags.common.json);
  if (gemm.parsed()) return run_gemm(gemm_flags);
  if (attention.parsed()) return run_attention(attention_flags);
  if (w4a16.parsed()) return run_w4a16(w4a16_flags);
  if (wgrad.parsed()) return run_wgrad(wgrad_flags);
  if (moe.parsed()) return run_moe(moe_flags);
  if (app.get_subcommands().empty()) {
    throw CLI::ValidationError(
        "name a command: info, gemm, dist-gemm, attention, decode, w4a16, wgrad, moe, remote, collective, selftest "
        "or doctor (--help says more)");
  }

  if (decode.parsed() && !team_flags.ranks && !Launcher::from_environment()) team_flags.ranks = 1;
  const Team team((decode.parsed() ? decode_flags.attention.common : common).device, team_flags);
  if (team_flags.processes && !team.is_launched() && team.size() > 1) return spawn_ranks(team.size(), command_line);
  if (dist_gemm.parsed()) return run_dist_gemm(team, gemm_flags, rank_flags);
  if (decode.parsed()) return run_decode(team, decode_flags);
  if (remote.parsed()) return run_remote(team, remote_flags, common);
  if (doctor.parsed()) return run_doctor(team, common);
  return collective.parsed() ? run_collective(team, collective_flags, common) : run_selftest(team, common);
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
    return dispatch(std::span(argv, argc));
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
