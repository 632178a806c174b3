#pragma once

#include "tools/cli/comm/team.hpp"
#include "tools/harness/verdict.hpp"

// The parts of the doctor's report. Every rank takes part in each, and only rank 0's report and verdict are filled.

namespace tileweft::cli {

void add_gpus(Report& report);
harness::Verdict add_selftest(Report& report, const Team& team, const CommonFlags& common);
/// Times the layers of a tensor-parallel MLP, beside NCCL and cuBLAS if they can run, and compares the results.
harness::Verdict add_benchmark(Report& report, const Team& team, const CommonFlags& common);

}  // namespace tileweft::cli
