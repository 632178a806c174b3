cmake_minimum_required(VERSION 3.25)
project(tileweft VERSION 0.1.0 LANGUAGES CXX)

option(TILEWEFT_CPU_ONLY "Leave out the GPU back end even if nvcc is found" "$ENV{TILEWEFT_CPU_ONLY}")
option(TILEWEFT_PYTHON "Build the Python module" OFF)
option(TILEWEFT_TESTS "Build the tests and benchmarks" OFF)
option(TILEWEFT_STRICT "Fail on warnings, register spills and serialised wgmma" OFF)
option(TILEWEFT_TIERS_ON_HOPPER "Also compile the older tiers for Hopper, so that it can test them" OFF)

include(GNUInstallDirs)
include(cmake/toolchain.cmake)
include(cmake/sources.cmake)
include(cmake/dependencies.cmake)

add_subdirectory(src)
add_subdirectory(tools/harness)
add_subdirectory(tools/cli)
include(cmake/install.cmake)

if(TILEWEFT_PYTHON)
  add_subdirectory(python)
endif()

if(TILEWEFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
endif()
