# The emulated tests again, with the faults of plant-faults.sh in their kernels. A sample is one of the tests. The target
# `planted_faults` tries them all.

set(script "${CMAKE_CURRENT_SOURCE_DIR}/plant-faults.sh")
set(copies "${CMAKE_CURRENT_BINARY_DIR}/planted")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}")
execute_process(COMMAND "${script}" files OUTPUT_VARIABLE files OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REPLACE "\n" ";" files "${files}")
list(TRANSFORM files PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE originals)
list(TRANSFORM files PREPEND "${copies}/" OUTPUT_VARIABLE edited)
add_custom_command(OUTPUT ${edited} COMMAND "${script}" plant "${copies}" DEPENDS "${script}" ${originals})
add_custom_target(tileweft_planted_sources DEPENDS ${edited})

function(tileweft_planted_tests name)
  tileweft_emulated_kernels(${name}_kernels ${ARGN})
  add_dependencies(${name}_kernels tileweft_planted_sources)
  target_include_directories(${name}_kernels BEFORE PRIVATE "${copies}" "${copies}/src" "${copies}/include")
  target_compile_options(${name}_kernels PRIVATE -w -include "${CMAKE_CURRENT_SOURCE_DIR}/planted.hpp")
  tileweft_emulated_program(${name} ${name}_kernels)
  set_target_properties(${name}_kernels PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
endfunction()

set(probes ../../instructions/device_api_test.cu ../../instructions/tma_test.cu)
set(sample ${TILEWEFT_KERNELS})
list(FILTER sample INCLUDE REGEX "/src/comm/")
tileweft_planted_tests(tileweft_planted_sample ${sample} ${probes})
target_sources(tileweft_planted_sample PRIVATE sample_tier.cpp)
add_test(NAME Emulated.PlantedFaults.AreCaught COMMAND "${script}" try $<TARGET_FILE:tileweft_planted_sample> sample 0)

tileweft_planted_tests(tileweft_planted_tests ${TILEWEFT_KERNELS} ${probes} ../../distributed/hold_sms.cu)
set_target_properties(tileweft_planted_tests PROPERTIES EXCLUDE_FROM_ALL ON)
add_custom_target(planted_faults COMMAND "${script}" try $<TARGET_FILE:tileweft_planted_tests> all 0 1 2 USES_TERMINAL)
