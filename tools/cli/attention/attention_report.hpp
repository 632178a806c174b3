#pragma once

#include "tools/cli/report.hpp"
#include "tools/harness/attention/attention_data.hpp"

namespace tileweft::cli {

/// Adds the sizes and the options of an attention or a decode.
void add_attention(Report& report, const char* command, const harness::AttentionData& data);

}  // namespace tileweft::cli
