#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/driver/sharing.hpp"
#include "runtime/text.hpp"
#include "runtime/tier_choice.hpp"
#include "tools/cli/comm/doctor.hpp"

namespace tileweft::cli {
namespace {

namespace driver = detail::driver;
using detail::Tier;
using detail::TierRules;

Report::Json add_gpu(Report& report, int gpu) {
  const driver::GpuInfo info = driver::gpu_info(gpu);
  std::vector<int> peers;
  for (int peer = 0; peer < driver::gpu_count(); ++peer) {
    if (peer != gpu && driver::link_to(gpu, driver::gpu_name(peer)).value_or(driver::PeerLink{}).has_access)
      peers.push_back(peer);
  }
  const std::optional<Tier> tier = TierRules::of_this_process().choose(info.architecture);
  report.add(detail::name_of(Device::cuda(gpu)),
             fmt::format("{}, sm_{} ({}), {} SMs, {}; peer access: {}", info.name, info.architecture,
                         tier ? fmt::format("tier {}", name_of(*tier)) : "unsupported", info.sm_count,
                         detail::bytes_text(static_cast<double>(info.memory_bytes)),
                         peers.empty() ? "none" : fmt::format("cuda:{}", fmt::join(peers, ", cuda:"))));
  return {{"name", info.name},
          {"architecture", info.architecture},
          {"supported", tier.has_value()},
          {"tier", tier ? Report::Json(name_of(*tier)) : Report::Json()},
          {"sms", info.sm_count},
          {"memory_bytes", info.memory_bytes},
          {"peers", peers}};
}

/// What each kind of GPU can do, and how well that is known.
void add_tiers(Report& report) {
  struct Row {
    Tier tier;
    std::string_view gpus;
    std::string_view operations;
    std::string_view tested_on;
  };
  constexpr std::array rows{Row{Tier::sm90, "Hopper", "all", "H100, H200"},
                            Row{Tier::sm80, "Ampere, Ada, Blackwell", "all", "Hopper only"},
                            Row{Tier::sm70, "Volta, Turing", "4-bit GEMM in f16", "Hopper only"}};
  constexpr std::string_view columns = "{:<6}{:<24}{:<19}{:<13}{}";
  const std::vector<Tier>& built = TierRules::of_this_process().built;
  Report::Json tiers = Report::Json::array();
  report.add("tiers", fmt::format(columns, "tier", "GPUs", "operations", "has run on", "built"));
  for (const auto& [tier, gpus, operations, tested_on] : rows) {
    const bool is_built = std::ranges::count(built, tier) > 0;
    tiers.push_back({{"name", name_of(tier)},
                     {"gpus", gpus},
                     {"operations", operations},
                     {"tested_on", tested_on},
                     {"built", is_built}});
    report.add("", fmt::format(columns, name_of(tier), gpus, operations, tested_on, is_built ? "yes" : "no"),
               {{"tiers", tiers}});
  }
}

}  // namespace

void add_gpus(Report& report) {
  Report::Json gpus = Report::Json::array();
  for (int gpu = 0; gpu < driver::gpu_count(); ++gpu) gpus.push_back(add_gpu(report, gpu));
  if (gpus.empty()) report.add("cuda", "no GPU: " + driver::why_no_gpu());
  report.add_facts({{"gpus", gpus}});
}

int run_info(bool json) {
  Report report;
  report.add("tileweft", TILEWEFT_VERSION, {{"version", TILEWEFT_VERSION}});
  const int threads = detail::processor_count(Device::cpu());
  report.add("cpu", fmt::format("{} threads", threads), {{"cpu_threads", threads}});

  add_gpus(report);
  add_tiers(report);

  std::vector<std::string> kernels;
  for (const auto& [name, kernel] : detail::all_kernels()) kernels.push_back(name);
  report.add("kernels", fmt::format("{} built", kernels.size()), {{"kernels", kernels}});
  for (const std::string& kernel : kernels) report.add("", kernel);
  report.print(json);
  return exit_verified;
}

}  // namespace tileweft::cli
