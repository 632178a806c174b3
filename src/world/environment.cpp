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
      {"TILEWEFT_RANK", "TILEWEFT_WORLD_SIZE", "TILEWEFT_LOCAL_RANK", "TILEWEFT_LOCAL_SIZE", "", {"TILEWEFT_JOB"}},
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
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "", {}},  // MPICH's mpirun.
      {"SLURM_PROCID",
       "SLURM_STEP_NUM_TASKS",
       "SLURM_LOCALID",
       "",
       "SLURM_STEP_NUM_NODES",
       {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
  };
}

std::string job_of(const Convention& names, const Environment& environment, bool spans_machines) {
  std::string job;
  for (const std::string& name : names.job) {
    // Each machine counts its own restarts, and may have its own name for the first.
    const bool may_differ = spans_machines && (name.ends_with("RESTART_COUNT") || name == "MASTER_ADDR");
    if (const std::string value = environment(name); !value.empty() && !may_differ)
      job += fmt::format("{}{}={}", job.empty() ? "" : " ", name, value);
  }
  return job.empty() && !spans_machines ? fmt::format("children of {}", ::getppid()) : job;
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
  const auto root_of = [&](int rank) {
    const std::string host = environment("MASTER_ADDR");
    if (std::string given = environment("TILEWEFT_ROOT"); !given.empty() || host.empty()) return given;
    // PyTorch's own store has MASTER_PORT, and on every interface.
    return fmt::format("{}:{}", rank == 0 ? "[::]" : host, number("MASTER_PORT", 29500, 1, 65534) + 1);
  };
  for (const Convention& names : conventions()) {
    // srun sets MPICH's too, but none that tells of machines.
    const bool is_srun_as_mpich = names.rank == "PMI_RANK" && environment(names.local_rank).empty();
    if (environment(names.rank).empty() || environment(names.size).empty() || is_srun_as_mpich) continue;
    Launcher launcher;
    launcher.size = number(names.size, 1, 1, max_ranks);
    launcher.rank = number(names.rank, 0, 0, launcher.size - 1);
    launcher.local_rank = number(names.local_rank, launcher.rank, 0, launcher.size - 1);
    launcher.spans_machines = number(names.local_size, launcher.size, 1, launcher.size) < launcher.size ||
                              number(names.machines, 1, 1, max_ranks) > 1;
    launcher.job = job_of(names, environment, launcher.spans_machines);
    if (launcher.spans_machines) launcher.root = root_of(launcher.rank);
    return launcher;
  }
  return std::nullopt;
}

}  // namespace tileweft::detail
