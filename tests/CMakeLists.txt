find_package(GTest REQUIRED)
include(GoogleTest)

add_library(tileweft_test_flags INTERFACE)
target_link_libraries(tileweft_test_flags INTERFACE tileweft_harness GTest::gmock)
# The time goes into compiling tests, not into running their own code.
target_compile_options(tileweft_test_flags INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-O0>)

# Tests of operations run on the CPU back end, the GPU and the emulator. The others need no emulator.
tileweft_find_sources(operation_tests *_test.cpp)
list(FILTER operation_tests INCLUDE REGEX "^(attention|conv|copy|distributed|gemm|moe|norm|comm/(collectives|heap|world_test)|sampling)")
list(FILTER operation_tests EXCLUDE REGEX "/(plan|custom)_test")
tileweft_find_sources(other_tests *_test.cpp EXCLUDE "^(instructions|ptx|comm/node|comm/races_test|gemm/dense/custom_test)")
list(REMOVE_ITEM other_tests ${operation_tests})

add_library(tileweft_operation_tests OBJECT support/devices.cpp support/main.cpp support/trial.cpp ${operation_tests})
tileweft_group_by_folder(tileweft_operation_tests)
target_link_libraries(tileweft_operation_tests PUBLIC tileweft_test_flags)

add_executable(tileweft_tests support/checkpoint_files.cpp support/plain_weight.cpp ${other_tests})
tileweft_group_by_folder(tileweft_tests)
target_link_libraries(tileweft_tests PRIVATE
  tileweft_operation_tests tileweft_harness_kernels tileweft_host tileweft_back_end tileweft_json)
target_compile_definitions(tileweft_tests PRIVATE TILEWEFT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_executable(tileweft_test_rank support/rank_main.cpp)
target_link_libraries(tileweft_test_rank PRIVATE tileweft_harness tileweft_host tileweft_back_end)
add_dependencies(tileweft_tests tileweft_command tileweft_test_rank)
# Tests take turns on a GPU, since those of several ranks need all of its SMs.
if(TILEWEFT_NVIDIA_SMI)
  set(take_turns RESOURCE_LOCK gpu)
endif()
gtest_discover_tests(tileweft_tests NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 300 ${take_turns})

tileweft_find_sources(probes instructions/*.cu)
list(TRANSFORM probes REPLACE "(.+)" "#include \"tests/\\1\"\n")
string(JOIN "" probes ${probes})
set(all_probes "${CMAKE_CURRENT_BINARY_DIR}/all_probes.cu")  # CMake 3.25 has no unity builds of CUDA.
file(CONFIGURE OUTPUT "${all_probes}" CONTENT "${probes}")
if(TILEWEFT_CUDA)
  tileweft_kernels(tileweft_tests TIERS sm90 FILES "${all_probes}")
  tileweft_kernels(tileweft_tests TIERS sm90 FILES gemm/dense/add_once.cu)
  tileweft_kernels(tileweft_tests TIERS sm80 sm90 FILES distributed/hold_sms.cu)
  if(TILEWEFT_sm90_CODE)
    target_sources(tileweft_tests PRIVATE gemm/dense/custom_test.cpp)
  endif()
endif()

# The host code that worlds use, compiled again under ThreadSanitizer. The tile product shares nothing, and is slow to
# compile, so it is taken as it is.
get_target_property(watched tileweft_host SOURCES)
list(FILTER watched INCLUDE REGEX "^(comm|copy|cpu|distributed|gemm/common|gemm/dense|norm|planning|runtime)/")
list(FILTER watched EXCLUDE REGEX "vectorized|decode|w4a16|moe")
list(TRANSFORM watched PREPEND ../src/)
get_target_property(watched_harness tileweft_harness SOURCES)
list(FILTER watched_harness EXCLUDE REGEX "^(attention|conv|moe)/|w4a16|trace")
list(TRANSFORM watched_harness PREPEND ../tools/harness/)
add_executable(tileweft_race_tests comm/races_test.cpp ${watched} ${watched_harness} ../src/runtime/driver/absent.cpp)
tileweft_group_by_folder(tileweft_race_tests)
target_link_libraries(tileweft_race_tests PRIVATE "$<FILTER:$<TARGET_OBJECTS:tileweft_host>,INCLUDE,vectorized|build_name>")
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
    ${TILEWEFT_KERNELS} ../tools/harness/comm/remote_step.cu "${all_probes}" instructions/faults_test.cpp
    instructions/ordering_test.cpp gemm/dense/add_once.cu distributed/hold_sms.cu)
  tileweft_find_sources(node_tests comm/node/*_test.cpp)
  add_library(tileweft_node_tests OBJECT ${node_tests} gemm/dense/custom_test.cpp)
  target_link_libraries(tileweft_node_tests PUBLIC tileweft_test_flags)
  tileweft_emulated_program(tileweft_emulated_tests tileweft_emulated_kernels tileweft_node_tests)
  gtest_discover_tests(tileweft_emulated_tests TEST_PREFIX Emulated. TEST_FILTER -*/cpu NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 300)
  # The emulator is slow at `mma`, so the portable tier runs only the tests that reach each of its kernels, and their edges.
  set(portable_tests "*.*ReachEveryKernel:*.ReachesEveryKernel*:*.Every*IsRight*:*.RunsEveryKernelOnOneRank*"
    "AttentionEdges.*:BackwardEdges.*:DecodeEdges.*:MixedQueries.Have*:RanksDecode.Gives*:Gemm.Rounds*:Gemm.TakesEveryDepth*:Gemm.TakesEmpty*:Traces.Have*"
    "W4a16Kernels.*:HeldSms.EveryGemmFinishes")
  list(JOIN portable_tests : portable_tests)
  gtest_discover_tests(tileweft_emulated_tests TEST_PREFIX Emulated.Sm80. TEST_FILTER "${portable_tests}-*/cpu"
    NO_PRETTY_VALUES PROPERTIES TIMEOUT 300 ENVIRONMENT TILEWEFT_ARCH=sm80)
  gtest_discover_tests(tileweft_emulated_tests TEST_PREFIX Emulated.Sm70. TEST_FILTER "W4a16Kernels.*:W4a16E*:W4a16Fusions.*-*/cpu"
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
  set_tests_properties(Package.InstallsAsAWheel PROPERTIES COST 100)  # The longest test starts first.
endif()
