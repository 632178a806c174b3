#include "comm/bootstrap/environment.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <vector>

#include "comm/bootstrap/lineage.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::comm {
namespace {

/// "NAME=value" for each of the variables that is set, separated by spaces.
std::string settings_of(const Environment& environment, std::initializer_list<const char*> names) {
  std::string settings;
  for (const char* name : names) {
    if (const std::string value = environment(name); !value.empty())
      settings += fmt::format("{}{}={}", settings.empty() ? "" : " ", name, value);
  }
  return settings;
}

// Each of these functions sets `placement.job` to what distinguishes this job from all others, if anything does.

void identify_torchrun(const Environment& environment, Placement& placement) {
  const std::string run = environment("TORCHELASTIC_RUN_ID");
  if (environment("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    placement.store = environment("MASTER_ADDR") + ":" + environment("MASTER_PORT");
  } else if (run.empty() || run == "none") {
    return;  // "none" is the default ID, and a port that was chosen by hand may be any job's.
  }
  // Each machine counts its own restarts.
  placement.job = settings_of(environment, {"MASTER_PORT", "TORCHELASTIC_RUN_ID",
                                            placement.spans_machines ? "" : "TORCHELASTIC_RESTART_COUNT"});
}

void identify_open_mpi(const Environment& environment, Placement& placement) {
  // Version 4 has a short hash as its namespace, but gives each job a random key.
  placement.job = settings_of(environment, {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"});
}

/// No variable names an MPICH job, but a single process starts all of its ranks on a machine, so that process does.
void identify_mpich(const Environment& environment, Placement& placement) {
  const std::optional origin = origin_of("MPI_LOCALRANKID", environment("MPI_LOCALRANKID"));
  if (origin && !placement.spans_machines)
    placement.job = fmt::format("children of {}, begun at {}", origin->launcher.id, origin->launcher.start);
}

void identify_slurm(const Environment& environment, Placement& placement) {
  // A job that is queued again keeps its ID.
  if (environment("SLURM_JOB_ID").empty()) return;
  placement.job = settings_of(environment, {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT",
                                            "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"});
}

/// The variables that one launcher sets.
struct Convention {
  std::string rank;
  std::string size;
  std::string local_rank;
  std::string local_size;
  std::string machines;
  void (*identify)(const Environment&, Placement&);
};

/// Innermost first, since srun may start mpirun, and either may start torchrun.
std::vector<Convention> conventions() {
  return {
      {"TILEWEFT_RANK", "TILEWEFT_WORLD_SIZE", "TILEWEFT_LOCAL_RANK", "TILEWEFT_LOCAL_SIZE", "",
       [](const Environment& /*environment*/, Placement& /*placement*/) {}},
      // DeepSpeed's launcher counts the machines instead of the local ranks.
      {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CROSS_SIZE", identify_torchrun},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "",
       identify_open_mpi},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "", identify_mpich},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_STEP_NUM_NODES", identify_slurm},
  };
}

/// The launchers that gave this process the same rank and size as `innermost`, which is the first. A script may only
/// have copied another launcher's numbers, as with RANK=$SLURM_PROCID.
std::vector<Convention> agreeing_with(const Convention& innermost, const Environment& environment) {
  std::vector<Convention> agreeing = conventions();
  std::erase_if(agreeing, [&](const Convention& other) {
    return environment(other.rank) != environment(innermost.rank) ||
           environment(other.size) != environment(innermost.size);
  });
  return agreeing;
}

/// The first of `launchers` that has set any of these variables, or else the first of all.
const Convention& first_with(const std::vector<Convention>& launchers, const Environment& environment,
                             std::initializer_list<std::string Convention::*> variables) {
  const auto found = std::ranges::find_if(launchers, [&](const Convention& names) {
    return std::ranges::any_of(variables, [&](auto variable) { return !environment(names.*variable).empty(); });
  });
  return found == launchers.end() ? launchers.front() : *found;
}

/// Whether the ranks are given an address that could be another machine's.
bool names_another_machine(const Environment& environment) {
  const std::string root = environment("TILEWEFT_ROOT");
  const std::string address = root.empty() ? environment("MASTER_ADDR") : root;
  constexpr std::array own_names{"localhost", "127.", "::1", "[::1]"};
  return !address.empty() && std::ranges::none_of(own_names, [&](const char* own) { return address.starts_with(own); });
}

void identify(const Convention& innermost, const Environment& environment, Placement& placement) {
  innermost.identify(environment, placement);
  if (const std::string name = settings_of(environment, {"TILEWEFT_JOB"}); !name.empty())
    placement.job += (placement.job.empty() ? "" : " ") + name;
  for (const Convention& outer : agreeing_with(innermost, environment)) {
    if (placement.job.empty()) outer.identify(environment, placement);
  }
}

}  // namespace

std::string from_this_process(const std::string& name) {
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): we never write the environment.
  return value == nullptr ? "" : value;
}

std::optional<Placement> find_launcher(const Environment& environment) {
  const auto number = [&](const std::string& name, int otherwise, int least, int most) {
    const std::string text = environment(name);
    if (text.empty()) return otherwise;
    int value = 0;
    const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (status == std::errc() && end == text.data() + text.size() && value >= least && value <= most) return value;
    fail(ErrorKind::invalid_argument, "World: {} is '{}', but must be a whole number from {} to {}", name, text, least,
         most);
  };
  const auto root_of = [&] {
    const std::string host = environment("MASTER_ADDR");
    if (std::string given = environment("TILEWEFT_ROOT"); !given.empty() || host.empty()) return given;
    // PyTorch's own store has MASTER_PORT.
    return fmt::format("{}:{}", host, number("MASTER_PORT", 29500, 1, 65534) + 1);
  };
  for (const Convention& names : conventions()) {
    // srun also sets MPICH's variables, but none of those that describe the machines.
    const bool is_srun_as_mpich = names.rank == "PMI_RANK" && environment(names.local_rank).empty();
    if (environment(names.rank).empty() || environment(names.size).empty() || is_srun_as_mpich) continue;
    Placement launcher;
    launcher.size = number(names.size, 1, 1, max_ranks);
    launcher.rank = number(names.rank, 0, 0, launcher.size - 1);
    // The numbers may also agree by chance, if each task of an outer launcher starts a world on its own machine.
    const auto agreeing = names_another_machine(environment) ? agreeing_with(names, environment) : std::vector{names};
    const Convention& local = first_with(agreeing, environment, {&Convention::local_rank});
    const Convention& layout = first_with(agreeing, environment, {&Convention::local_size, &Convention::machines});
    launcher.local_rank = number(local.local_rank, launcher.rank, 0, launcher.size - 1);
    // Without either variable, as on Kubernetes, ranks that are given a machine's address meet there.
    const bool is_told = !environment(layout.local_size).empty() || !environment(layout.machines).empty();
    // A launcher that knows of Tileweft would give that address in TILEWEFT_ROOT, and may have inherited MASTER_ADDR.
    const bool has_address =
        names_another_machine(environment) && (names.rank != "TILEWEFT_RANK" || !environment("TILEWEFT_ROOT").empty());
    launcher.spans_machines = is_told ? number(layout.local_size, launcher.size, 1, launcher.size) < launcher.size ||
                                            number(layout.machines, 1, 1, max_ranks) > 1
                                      : launcher.size > 1 && has_address;
    identify(names, environment, launcher);
    if (launcher.spans_machines) launcher.root = root_of();
    return launcher;
  }
  return std::nullopt;
}

}  // namespace tileweft::detail::comm
