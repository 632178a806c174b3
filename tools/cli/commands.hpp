#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tileweft/attention.hpp"
#include "tileweft/collectives.hpp"
#include "tileweft/conv.hpp"
#include "tools/harness/comm/remote.hpp"
#include "tools/harness/gemm/sharded_w4a16.hpp"

// The commands, and their flags as parsed. Each returns the program's exit status or throws.

namespace tileweft::cli {

inline constexpr int exit_verified = 0;
inline constexpr int exit_failed = 1;
inline constexpr int exit_bad_input = 2;

struct CommonFlags {
  std::string device = "auto";
  std::optional<DType> dtype;
  std::optional<DType> out_dtype;
  int iterations = 10;
  int warmup_iterations = 2;
  std::int64_t seed = 0;
  std::optional<double> eps;
  bool json = false;
  std::vector<std::string> inputs;
  std::optional<std::string> output;
};

struct GemmFlags {
  std::optional<std::int64_t> m;
  std::optional<std::int64_t> n;
  std::optional<std::int64_t> k;
  std::optional<std::int64_t> l;
  float alpha = 1;
  std::optional<float> beta;
  harness::GemmStorage storage;
  bool allow_tf32 = false;
  Activation activation = Activation::none;
  CommonFlags common;
};

struct AttentionFlags {
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> heads_q;
  std::optional<std::int64_t> heads_kv;
  std::optional<std::int64_t> length_q;
  std::optional<std::int64_t> length_kv;
  std::optional<std::int64_t> size_qk;
  std::optional<std::int64_t> size_vo;
  bool varlen = false;
  bool sinks = false;
  bool heads_outside = false;
  AttentionOptions options;
  CommonFlags common;
};

struct DecodeFlags {
  AttentionFlags attention;
  std::optional<std::int64_t> page_size;
};

struct W4a16Flags {
  GemmFlags gemm;
  std::optional<std::int64_t> group_size;
  std::optional<harness::Zeros> zeros;
  bool act_order = false;
  std::optional<std::string> checkpoint;
  std::optional<std::string> layer;
  GptqZeros gptq_zeros = GptqZeros::automatic;
  int ranks = 1;
  harness::WeightSplit split = harness::WeightSplit::columns;
};

struct WgradFlags {
  /// N, H, W and C; then K, R and S.
  std::array<std::optional<std::int64_t>, 7> sizes;
  WgradOptions options;
  std::optional<HeightWidth> padding;
  std::optional<float> beta;
  bool benchmark = false;
  bool save_workspace = false;
  std::string tag;
  CommonFlags common;
};

struct MoeFlags {
  std::optional<std::int64_t> tokens;
  std::optional<std::int64_t> hidden;
  std::optional<std::int64_t> intermediate;
  std::optional<int> experts;
  std::optional<int> top_k;
  std::optional<std::int64_t> group_size;
  bool mxfp4 = false;
  bool gpt_oss = false;
  float skew = 0;
  CommonFlags common;
};

inline constexpr std::array wgrad_size_names{"n", "h", "w", "c", "k", "r", "s"};

struct TeamFlags {
  std::optional<int> ranks;
  bool processes = false;
  Link link = Link::direct;
};

struct RemoteFlags {
  harness::RemotePattern pattern = {};
  harness::Addend addend = harness::Addend::f16;
  std::optional<std::int64_t> bytes;
};

struct CollectiveFlags {
  detail::Operation operation = {};
  AllReduceAlgorithm algorithm = AllReduceAlgorithm::automatic;
  std::optional<std::int64_t> bytes;
};

struct RankFlags {
  harness::Schedule schedule = harness::Schedule::all_gather_a;
  Strategy strategy = Strategy::automatic;
  bool f32_partials = false;
  std::optional<std::string> trace;
};

inline std::map<std::string, harness::Schedule> schedule_names() {
  using harness::Schedule;
  return {{"all-gather-a", Schedule::all_gather_a},
          {"all-gather-b", Schedule::all_gather_b},
          {"reduce-scatter-a", Schedule::reduce_scatter_a},
          {"reduce-scatter-b", Schedule::reduce_scatter_b},
          {"all-gather-k", Schedule::all_gather_k},
          {"all-reduce", Schedule::all_reduce},
          {"all-scatter", Schedule::all_scatter}};
}

inline std::map<std::string, harness::RemotePattern> pattern_names() {
  using enum harness::RemotePattern;
  return {{"load", load},           {"store", store},           {"all-load", all_load},
          {"all-store", all_store}, {"atomic-add", atomic_add}, {"atomic-xchg", atomic_exchange},
          {"message", message}};
}

inline std::map<std::string, detail::Operation> collective_names() {
  using detail::Operation;
  return {{"all-reduce", Operation::all_reduce},
          {"all-gather", Operation::all_gather},
          {"reduce-scatter", Operation::reduce_scatter},
          {"broadcast", Operation::broadcast},
          {"barrier", Operation::barrier}};
}

template <class Value>
std::string name_in(const std::map<std::string, Value>& names, Value value) {
  return std::ranges::find(names, value, [](const auto& entry) { return entry.second; })->first;
}

inline std::map<std::string, AttentionScheduler> scheduler_names() {
  return {{"auto", AttentionScheduler::automatic},
          {"individual", AttentionScheduler::individual},
          {"persistent", AttentionScheduler::persistent}};
}

int run_info(bool json);
int run_attention(const AttentionFlags& flags);
int run_w4a16(const W4a16Flags& flags);
int run_wgrad(const WgradFlags& flags);
int run_moe(const MoeFlags& flags);
int run_gemm(const GemmFlags& flags);

class Team;
int run_dist_gemm(const Team& team, const GemmFlags& flags, const RankFlags& ranks);
int run_decode(const Team& team, const DecodeFlags& flags);
int run_remote(const Team& team, const RemoteFlags& flags, const CommonFlags& common);
int run_collective(const Team& team, const CollectiveFlags& flags, const CommonFlags& common);
int run_selftest(const Team& team, const CommonFlags& common);
int run_doctor(const Team& team, const CommonFlags& common);

}  // namespace tileweft::cli
