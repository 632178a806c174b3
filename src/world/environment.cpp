#include "world/environment.hpp"

#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <vector>

#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

/// The variables that one launcher sets.
struct Convention {
  std::string rank;
  std::string size;
  std::string local_rank;
  std::string local_size;
  std::string machines;
  std::vector<std::string> job;  ///< If none of these is set, the ranks' common parent stands for the job.
};

/// Innermost first, since srun may start mpirun, and either may start torchrun.
std::vector<Convention> conventions() {
  return {
      {"TILEWEFT_RANK", "TILEWEFT_WORLD_SIZE", "", "", "", {"TILEWEFT_JOB"}},
      {"RANK",
       "WORLD_SIZE",
       "LOCAL_RANK",
       "LOCAL_WORLD_SIZE",
       "",
       {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
      {"OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       "",
       {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"}},
      {"MPI_LOCALRANKID", "PMI_SIZE", "", "MPI_LOCALNRANKS", "", {}},  // MPICH's mpirun.
      {"SLURM_PROCID",
       "SLURM_STEP_NUM_TASKS",
       "SLURM_LOCALID",
       "",
       "SLURM_STEP_NUM_NODES",
       {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
  };
}

}  // namespace

std::string from_this_process(const std::string& name) {
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): we never write the environment.
  return value == nullptr ? "" : value;
}

std::optional<Launcher> find_launcher(const Environment& environment) {
  const auto number = [&](const std::string& name, int otherwise, int least, int most) {
    const std::string text = environment(name);
    if (text.empty()) return otherwise;
    int value = 0;
    const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (status == std::errc() && end == text.data() + text.size() && value >= least && value <= most) return value;
    fail(ErrorKind::invalid_argument, "World: {} is '{}', but must be a whole number from {} to {}", name, text, least,
         most);
  };
  for (const Convention& names : conventions()) {
    if (environment(names.rank).empty() || environment(names.size).empty()) continue;
    Launcher launcher;
    launcher.size = number(names.size, 1, 1, max_ranks);
    launcher.rank = number(names.rank, 0, 0, launcher.size - 1);
    launcher.local_rank = number(names.local_rank, launcher.rank, 0, launcher.size - 1);
    if (number(names.local_size, launcher.size, 1, launcher.size) < launcher.size ||
        number(names.machines, 1, 1, max_ranks) > 1)
      fail(ErrorKind::unsupported, "World: this job spans several machines, but the ranks must be on one");
    for (const std::string& name : names.job) {
      if (const std::string value = environment(name); !value.empty())
        launcher.job += fmt::format("{}={} ", name, value);
    }
    if (launcher.job.empty()) launcher.job = fmt::format("children of {} ", ::getppid());
    launcher.job.pop_back();
    return launcher;
  }
  return std::nullopt;
}

}  // namespace tileweft::detail
