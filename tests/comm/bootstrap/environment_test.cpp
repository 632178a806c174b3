#include "comm/bootstrap/environment.hpp"

#include <map>

#include "tests/support/errors.hpp"

namespace tileweft::detail::comm {
namespace {

using test::refuses;
using Variables = std::map<std::string, std::string>;

std::optional<Placement> launcher_of(Variables variables, const Variables& others = {}) {
  variables.insert(others.begin(), others.end());
  return find_launcher([&](const std::string& name) { return variables[name]; });
}

Variables srun() {
  return {{"SLURM_PROCID", "2"},         {"SLURM_LOCALID", "2"}, {"SLURM_STEP_NUM_TASKS", "4"},
          {"SLURM_STEP_NUM_NODES", "1"}, {"SLURM_JOB_ID", "77"}, {"SLURM_STEP_ID", "0"}};
}

TEST(Launchers, EachStepOfSrunIsAJobButABatchScriptIsNone) {
  const Placement step = launcher_of(srun()).value_or(Placement{});
  EXPECT_EQ(std::tuple(step.rank, step.size, step.local_rank), std::tuple(2, 4, 2));
  EXPECT_NE(step.job, launcher_of({{"SLURM_STEP_ID", "1"}}, srun()).value_or(step).job);
  EXPECT_NE(step.job, launcher_of({{"SLURM_RESTART_COUNT", "1"}}, srun()).value_or(step).job);
  EXPECT_FALSE(launcher_of({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}, {"SLURM_JOB_ID", "77"}}));
}

TEST(Launchers, TheInnermostCounts) {
  const Placement inner =
      launcher_of({{"RANK", "5"}, {"WORLD_SIZE", "8"}, {"MASTER_PORT", "29500"}}, srun()).value_or(Placement{});
  EXPECT_EQ(std::tuple(inner.rank, inner.size, inner.job), std::tuple(5, 8, ""));
  EXPECT_EQ(
      launcher_of({{"PMI_RANK", "1"}, {"MPI_LOCALRANKID", "1"}, {"PMI_SIZE", "3"}}, srun()).value_or(Placement{}).size,
      3);
  EXPECT_EQ(launcher_of({{"PMI_RANK", "2"}, {"PMI_SIZE", "4"}}, srun()).value_or(Placement{}).job,
            "SLURM_JOB_ID=77 SLURM_STEP_ID=0");
}

TEST(Launchers, NameAJobOnlyByWhatNoOtherJobHas) {
  const Variables by_hand{{"RANK", "2"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "first"}, {"MASTER_PORT", "500"}};
  const auto identity = [&](const Variables& more) {
    const Placement placement = launcher_of(more, by_hand).value_or(Placement{});
    return std::pair(placement.job, placement.store);
  };
  using Identity = std::pair<std::string, std::string>;
  EXPECT_EQ(identity({}), Identity("", ""));
  EXPECT_EQ(identity({{"TORCHELASTIC_RUN_ID", "none"}}), Identity("", ""));
  EXPECT_EQ(identity({{"TORCHELASTIC_RUN_ID", "7"}}), Identity("MASTER_PORT=500 TORCHELASTIC_RUN_ID=7", ""));
  EXPECT_EQ(identity({{"TORCHELASTIC_USE_AGENT_STORE", "True"}}), Identity("MASTER_PORT=500", "first:500"));
  EXPECT_EQ(identity({{"TILEWEFT_JOB", "a"}}), Identity("TILEWEFT_JOB=a", ""));
  EXPECT_EQ(identity({{"TILEWEFT_JOB", "a"}, {"TORCHELASTIC_RUN_ID", "7"}}).first,
            "MASTER_PORT=500 TORCHELASTIC_RUN_ID=7 TILEWEFT_JOB=a");
  EXPECT_EQ(identity(srun()).first, "SLURM_JOB_ID=77 SLURM_STEP_ID=0");
}

TEST(Launchers, NonsenseIsRefused) {
  EXPECT_TRUE(refuses([] { launcher_of({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); },
                      "RANK is '2', but must be a whole number from 0 to 1"));
  EXPECT_TRUE(refuses([] { launcher_of({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}); }, "WORLD_SIZE is '2x'"));
}

TEST(Launchers, TellOfSeveralMachinesAndWhereTheyMeet) {
  const auto meeting = [](const Variables& variables, const Variables& others) {
    const Placement launcher = launcher_of(variables, others).value_or(Placement{});
    return std::tuple(launcher.spans_machines, launcher.root, launcher.job);
  };
  const Variables torchrun{{"RANK", "3"},
                           {"WORLD_SIZE", "4"},
                           {"LOCAL_WORLD_SIZE", "2"},
                           {"MASTER_ADDR", "first"},
                           {"MASTER_PORT", "500"},
                           {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                           {"TORCHELASTIC_RESTART_COUNT", "1"}};
  EXPECT_EQ(meeting({}, torchrun), std::tuple(true, "first:501", "MASTER_PORT=500"));
  EXPECT_EQ(meeting({{"RANK", "0"}, {"MASTER_ADDR", "127.0.0.1"}}, torchrun),
            std::tuple(true, "127.0.0.1:501", "MASTER_PORT=500"));
  EXPECT_EQ(std::get<1>(meeting({{"TILEWEFT_ROOT", "other:7"}}, torchrun)), "other:7");
  EXPECT_FALSE(std::get<0>(meeting({{"LOCAL_WORLD_SIZE", "4"}}, torchrun)));
  EXPECT_EQ(meeting({{"SLURM_STEP_NUM_NODES", "2"}}, srun()), std::tuple(true, "", "SLURM_JOB_ID=77 SLURM_STEP_ID=0"));
}

TEST(Launchers, TellOfSeveralMachinesWithoutLocalWorldSize) {
  const Variables copied{{"RANK", "2"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "first"}, {"MASTER_PORT", "500"}};
  const auto place = [&](Variables variables, const Variables& outer = {}) {
    variables.insert(copied.begin(), copied.end());
    const Placement placement = launcher_of(variables, outer).value_or(Placement{});
    return std::tuple(placement.spans_machines, placement.local_rank, placement.root);
  };
  Variables two_nodes = srun();
  two_nodes["SLURM_STEP_NUM_NODES"] = "2";
  two_nodes["SLURM_LOCALID"] = "0";
  const Variables mpirun{{"OMPI_COMM_WORLD_RANK", "2"},
                         {"OMPI_COMM_WORLD_SIZE", "4"},
                         {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
  EXPECT_EQ(place({{"CROSS_SIZE", "2"}, {"LOCAL_RANK", "0"}}), std::tuple(true, 0, "first:501"));
  EXPECT_EQ(place({}, two_nodes), std::tuple(true, 0, "first:501"));
  EXPECT_EQ(place({{"LOCAL_RANK", "1"}}, mpirun), std::tuple(true, 1, "first:501"));
  EXPECT_EQ(place({}, srun()), std::tuple(false, 2, ""));
  EXPECT_EQ(place({{"WORLD_SIZE", "3"}}, srun()), std::tuple(true, 2, "first:501")) << "these are not srun's ranks";
  EXPECT_EQ(place({}), std::tuple(true, 2, "first:501")) << "nothing says that there is only one machine";
  EXPECT_EQ(place({{"TILEWEFT_RANK", "1"}, {"TILEWEFT_WORLD_SIZE", "2"}}), std::tuple(false, 1, ""));
  EXPECT_EQ(place({{"LOCAL_WORLD_SIZE", "4"}}), std::tuple(false, 2, ""));
  for (const char* own : {"localhost", "127.0.0.1", "::1", ""})
    EXPECT_EQ(place({{"MASTER_ADDR", own}}, two_nodes), std::tuple(false, 2, "")) << own;
}

}  // namespace
}  // namespace tileweft::detail::comm
