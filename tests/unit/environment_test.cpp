#include "world/environment.hpp"

#include <map>

#include "tests/support/errors.hpp"

namespace tileweft::detail {
namespace {

using test::refuses;
using Variables = std::map<std::string, std::string>;

std::optional<Launcher> launcher_of(Variables variables, const Variables& others = {}) {
  variables.insert(others.begin(), others.end());
  return find_launcher([&](const std::string& name) { return variables[name]; });
}

Variables srun() {
  return {{"SLURM_PROCID", "2"},         {"SLURM_LOCALID", "2"}, {"SLURM_STEP_NUM_TASKS", "4"},
          {"SLURM_STEP_NUM_NODES", "1"}, {"SLURM_JOB_ID", "77"}, {"SLURM_STEP_ID", "0"}};
}

TEST(Launchers, EachStepOfSrunIsAJobButABatchScriptIsNone) {
  const Launcher step = launcher_of(srun()).value_or(Launcher{});
  EXPECT_EQ(std::tuple(step.rank, step.size, step.local_rank), std::tuple(2, 4, 2));
  EXPECT_NE(step.job, launcher_of({{"SLURM_STEP_ID", "1"}}, srun()).value_or(step).job);
  EXPECT_FALSE(launcher_of({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}, {"SLURM_JOB_ID", "77"}}));
}

TEST(Launchers, TheInnermostCounts) {
  const Launcher inner =
      launcher_of({{"RANK", "5"}, {"WORLD_SIZE", "8"}, {"MASTER_PORT", "29500"}}, srun()).value_or(Launcher{});
  EXPECT_EQ(std::tuple(inner.rank, inner.size, inner.job), std::tuple(5, 8, "MASTER_PORT=29500"));
  EXPECT_EQ(
      launcher_of({{"PMI_RANK", "1"}, {"MPI_LOCALRANKID", "1"}, {"PMI_SIZE", "3"}}, srun()).value_or(Launcher{}).size,
      3);
  EXPECT_EQ(launcher_of({{"PMI_RANK", "2"}, {"PMI_SIZE", "4"}}, srun()).value_or(Launcher{}).job,
            "SLURM_JOB_ID=77 SLURM_STEP_ID=0");
}

TEST(Launchers, NonsenseIsRefused) {
  EXPECT_TRUE(refuses([] { launcher_of({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); },
                      "RANK is '2', but must be a whole number from 0 to 1"));
  EXPECT_TRUE(refuses([] { launcher_of({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}); }, "WORLD_SIZE is '2x'"));
}

TEST(Launchers, TellOfSeveralMachinesAndWhereTheyMeet) {
  const auto meeting = [](const Variables& variables, const Variables& others) {
    const Launcher launcher = launcher_of(variables, others).value_or(Launcher{});
    return std::tuple(launcher.spans_machines, launcher.root, launcher.job);
  };
  const Variables torchrun{{"RANK", "3"},
                           {"WORLD_SIZE", "4"},
                           {"LOCAL_WORLD_SIZE", "2"},
                           {"MASTER_ADDR", "first"},
                           {"MASTER_PORT", "500"},
                           {"TORCHELASTIC_RESTART_COUNT", "1"}};
  EXPECT_EQ(meeting({}, torchrun), std::tuple(true, "first:501", "MASTER_PORT=500"));
  EXPECT_EQ(meeting({{"RANK", "0"}, {"MASTER_ADDR", "127.0.0.1"}}, torchrun),
            std::tuple(true, "[::]:501", "MASTER_PORT=500"));
  EXPECT_EQ(std::get<1>(meeting({{"TILEWEFT_ROOT", "other:7"}}, torchrun)), "other:7");
  EXPECT_FALSE(std::get<0>(meeting({{"LOCAL_WORLD_SIZE", "4"}}, torchrun)));
  EXPECT_EQ(meeting({{"SLURM_STEP_NUM_NODES", "2"}}, srun()), std::tuple(true, "", "SLURM_JOB_ID=77 SLURM_STEP_ID=0"));
}

}  // namespace
}  // namespace tileweft::detail
