find_package(GTest REQUIRED)
include(GoogleTest)

add_library(tileweft_test_flags INTERFACE)
target_link_libraries(tileweft_test_flags INTERFACE tileweft_harness GTest::gmock)
# The time goes into compiling tests, not into running their own code.
target_compile_options(tileweft_test_flags INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-O0>)

add_library(tileweft_operation_tests OBJECT
  support/devices.cpp support/trial.cpp
  operations/attention_edges_test.cpp operations/attention_errors_test.cpp operations/attention_test.cpp
  operations/collectives_test.cpp operations/decode_edges_test.cpp operations/decode_test.cpp
  operations/gemm_errors_test.cpp operations/gemm_test.cpp
  operations/parallel_gemm_test.cpp operations/ranks_decode_test.cpp operations/sequence_test.cpp
  operations/symmetric_test.cpp operations/trace_test.cpp operations/w4a16_all_reduce_test.cpp
  operations/w4a16_edges_test.cpp operations/w4a16_errors_test.cpp operations/w4a16_test.cpp operations/wgrad_test.cpp
  operations/world_test.cpp)
target_link_libraries(tileweft_operation_tests PUBLIC tileweft_test_flags)

add_executable(tileweft_tests
  support/main.cpp
  command/attention_command_test.cpp command/command_test.cpp command/decode_command_test.cpp
  command/hosts_test.cpp command/jobs_test.cpp command/processes_test.cpp
  command/w4a16_command_test.cpp command/wgrad_command_test.cpp
  operations/large_test.cpp
  support/checkpoint_files.cpp unit/checkpoint_config_test.cpp unit/checkpoint_fixtures_test.cpp
  unit/checkpoint_fuzz_test.cpp unit/checkpoint_test.cpp unit/gptq_zeros_test.cpp unit/json_test.cpp
  unit/pattern_test.cpp
  support/plain_weight.cpp unit/quantized_formats_test.cpp unit/quantized_test.cpp
  unit/numbers_test.cpp unit/plan_test.cpp unit/roster_test.cpp unit/safetensors_test.cpp unit/tensor_test.cpp
  unit/vectorized_test.cpp unit/verify_attention_test.cpp unit/verify_test.cpp unit/w4a16_packing_test.cpp
  unit/environment_test.cpp unit/hub_test.cpp unit/tier_test.cpp unit/token_test.cpp unit/w4a16_plan_test.cpp)
target_link_libraries(tileweft_tests PRIVATE
  tileweft_operation_tests tileweft_harness_kernels tileweft_host tileweft_back_end tileweft_json)
target_compile_definitions(tileweft_tests PRIVATE TILEWEFT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_executable(tileweft_test_rank support/rank_main.cpp)
target_link_libraries(tileweft_test_rank PRIVATE tileweft_harness tileweft_host tileweft_back_end)
add_dependencies(tileweft_tests tileweft_command tileweft_test_rank)
gtest_discover_tests(tileweft_tests NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 300 RESOURCE_LOCK devices)

set(probes
  instructions/device_api_test.cu instructions/math_test.cu instructions/memory_test.cu instructions/pairs_test.cu
  instructions/thread_test.cu instructions/tma_test.cu instructions/transfer_test.cu instructions/warp_product_test.cu
  instructions/wgmma_test.cu)
if(TILEWEFT_CUDA)
  tileweft_kernels(tileweft_tests TIERS sm90 FILES ${probes})
endif()

# The host code that worlds use, compiled again under ThreadSanitizer. The tile product shares nothing, and is slow to
# compile, so it is taken as it is.
get_target_property(watched tileweft_host SOURCES)
list(FILTER watched INCLUDE REGEX "^(cpu|gemm|kernels|parallel|runtime|world)/")
list(REMOVE_ITEM watched cpu/vectorized.cpp parallel/ranks_decode.cpp parallel/w4a16_all_reduce.cpp)
list(TRANSFORM watched PREPEND ../src/)
foreach(name IN ITEMS array gemm_data payload placed_gemm random remote remote_step sharding shared_verdict stress timing
                      verdict verify verify_ranks)
  list(APPEND watched ../harness/${name}.cpp)
endforeach()
add_executable(tileweft_race_tests operations/races_test.cpp ${watched} ../src/runtime/driver_absent.cpp
  "$<FILTER:$<TARGET_OBJECTS:tileweft_host>,INCLUDE,vectorized>")
add_dependencies(tileweft_race_tests tileweft_host)
target_include_directories(tileweft_race_tests PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(tileweft_race_tests PRIVATE tileweft_flags tileweft_fmt GTest::gtest_main)
target_compile_options(tileweft_race_tests PRIVATE -O0 -fsanitize=thread)
target_link_options(tileweft_race_tests PRIVATE -fsanitize=thread)
# It cannot start where addresses are as random as recent kernels make them.
add_test(NAME ThreadSanitizer.SeesNoRaceBetweenRanks COMMAND setarch --addr-no-randomize $<TARGET_FILE:tileweft_race_tests>)

add_executable(tileweft_ptx_tests ptx/rules.cpp ptx/rules_test.cpp)
target_link_libraries(tileweft_ptx_tests PRIVATE tileweft_flags GTest::gmock_main)
target_include_directories(tileweft_ptx_tests PRIVATE "${PROJECT_SOURCE_DIR}")
set(kernel_objects "$<TARGET_OBJECTS:tileweft_back_end>")
if(TARGET tileweft_remote_kernels)
  list(APPEND kernel_objects "$<TARGET_OBJECTS:tileweft_remote_kernels>")
endif()
set(object_list "${CMAKE_CURRENT_BINARY_DIR}/kernel_objects.txt")
file(GENERATE OUTPUT "${object_list}" CONTENT "$<JOIN:${kernel_objects},\n>\n")
target_compile_definitions(tileweft_ptx_tests PRIVATE TILEWEFT_OBJECT_LIST="$<$<BOOL:${TILEWEFT_CUDA}>:${object_list}>")
gtest_discover_tests(tileweft_ptx_tests)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_subdirectory(emulator)
  tileweft_emulated_kernels(tileweft_emulated_kernels
    ${TILEWEFT_KERNELS} ../harness/remote_step.cu ${probes} instructions/faults_test.cpp)
  add_executable(tileweft_emulated_tests support/main.cpp operations/nccl_test.cpp)
  target_link_libraries(tileweft_emulated_tests PRIVATE
    tileweft_operation_tests tileweft_host tileweft_emulator tileweft_emulated_kernels)
  gtest_discover_tests(tileweft_emulated_tests TEST_PREFIX Emulated. TEST_FILTER -*/cpu NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 300)
  # The emulator is slow at `mma`, so the portable tier runs only the tests that reach each of its kernels, and their edges.
  set(portable_tests "*.*ReachEveryKernel:*.ReachesEveryKernel*:*.Every*IsRight*:*.RunsEveryKernelOnOneRank*"
    "AttentionEdges.*:DecodeEdges.*:RanksDecode.Gives*:Gemm.Rounds*:Gemm.TakesEveryDepth*:Gemm.TakesEmpty*:Traces.Have*"
    "W4a16Kernels.*")
  list(JOIN portable_tests : portable_tests)
  gtest_discover_tests(tileweft_emulated_tests TEST_PREFIX Emulated.Sm80. TEST_FILTER "${portable_tests}-*/cpu"
    NO_PRETTY_VALUES PROPERTIES TIMEOUT 300 ENVIRONMENT TILEWEFT_ARCH=sm80)
  gtest_discover_tests(tileweft_emulated_tests TEST_PREFIX Emulated.Sm70. TEST_FILTER "W4a16Kernels.*:W4a16E*-*/cpu"
    NO_PRETTY_VALUES PROPERTIES TIMEOUT 300 ENVIRONMENT TILEWEFT_ARCH=sm70)
  # So many blocks merge their results in two rounds.
  add_test(NAME Emulated.Decode.SharesOutAmongManySms
    COMMAND tileweft_emulated_tests --gtest_filter=Decode.SharesOutLongAndShortSequences/gpu)
  set_tests_properties(Emulated.Decode.SharesOutAmongManySms PROPERTIES ENVIRONMENT TILEWEFT_EMULATED_SMS=40)
else()
  message(NOTICE "Tileweft: the emulator needs g++, so its tests are left out")
endif()

add_test(NAME Scripts.RefuseWhatTheyShould COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/scripts/checks_test.sh")
add_test(NAME Package.BuildsAnOutsideProject
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/scripts/package_test.sh" "${PROJECT_BINARY_DIR}")
if(TILEWEFT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_test(NAME Package.InstallsAsAWheel COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/scripts/wheel_test.sh" "${Python_EXECUTABLE}")
endif()
