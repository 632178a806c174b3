add_executable(tileweft_command
  attention.cpp attention_inputs.cpp attention_report.cpp collective.cpp command_flags.cpp decode.cpp decode_inputs.cpp
  devices.cpp gemm.cpp gemm_inputs.cpp gemm_run.cpp info.cpp inputs.cpp main.cpp measure.cpp remote.cpp report.cpp
  selftest.cpp spawn.cpp team.cpp w4a16.cpp w4a16_inputs.cpp wgrad.cpp wgrad_inputs.cpp)
target_link_libraries(tileweft_command PRIVATE
  tileweft_harness tileweft_harness_kernels tileweft_host tileweft_back_end tileweft_cli11 tileweft_json)
target_compile_definitions(tileweft_command PRIVATE TILEWEFT_VERSION="${PROJECT_VERSION}")
set_target_properties(tileweft_command PROPERTIES OUTPUT_NAME tileweft)
