#pragma once

#include <CLI/CLI.hpp>

#include "tools/cli/commands.hpp"

// Each command's flags, and their help.

namespace tileweft::cli {

void add_gemm_flags(CLI::App& command, GemmFlags& flags);
/// For the GEMMs on one device.
void add_activation_flag(CLI::App& command, GemmFlags& flags);
void add_w4a16_flags(CLI::App& command, W4a16Flags& flags);
void add_attention_flags(CLI::App& command, AttentionFlags& flags);
void add_decode_flags(CLI::App& command, DecodeFlags& flags);
void add_wgrad_flags(CLI::App& command, WgradFlags& flags);
void add_moe_flags(CLI::App& command, MoeFlags& flags);

void add_team_flags(CLI::App& command, TeamFlags& flags);
void add_rank_flags(CLI::App& command, RankFlags& flags);
void add_remote_flags(CLI::App& command, RemoteFlags& flags, CommonFlags& common);
void add_collective_flags(CLI::App& command, CollectiveFlags& flags, CommonFlags& common);
void add_selftest_flags(CLI::App& command, CommonFlags& common);

}  // namespace tileweft::cli
