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
  EXPECT_EQ(launcher_of({{"MPI_LOCALRANKID", "1"}, {"PMI_SIZE", "3"}}, srun()).value_or(Launcher{}).size, 3);
}

TEST(Launchers, NonsenseAndSeveralMachinesAreRefused) {
  EXPECT_TRUE(refuses([] { launcher_of({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); },
                      "RANK is '2', but must be a whole number from 0 to 1"));
  EXPECT_TRUE(refuses([] { launcher_of({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}); }, "WORLD_SIZE is '2x'"));
  EXPECT_TRUE(refuses([] { launcher_of({{"SLURM_STEP_NUM_NODES", "2"}}, srun()); }, "several machines",
                      ErrorKind::unsupported));
  EXPECT_TRUE(refuses([] { launcher_of({{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}}); },
                      "several machines", ErrorKind::unsupported));
}

}  // namespace
}  // namespace tileweft::detail
