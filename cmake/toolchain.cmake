# Compilers, and the flags that all of our own code is built with (the target tileweft_flags).

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
option(CMAKE_UNITY_BUILD "Compile each folder as one translation unit" ${PROJECT_IS_TOP_LEVEL})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

set(TILEWEFT_CUDA OFF)
if(TILEWEFT_CPU_ONLY)
  message(NOTICE "Tileweft: building for the CPU only")
else()
  find_program(TILEWEFT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  find_program(TILEWEFT_NVIDIA_SMI nvidia-smi)
  if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "" AND TILEWEFT_NVCC)
    set(CMAKE_CUDA_COMPILER "${TILEWEFT_NVCC}" CACHE FILEPATH "")
  endif()
  if(CMAKE_CUDA_COMPILER OR NOT "$ENV{CUDACXX}" STREQUAL "")
    set(TILEWEFT_CUDA ON)
  elseif(SKBUILD AND (EXISTS /proc/driver/nvidia OR TILEWEFT_NVIDIA_SMI))
    # pip hides notices, so this user would learn only at the first call.
    message(FATAL_ERROR "This machine has an NVIDIA driver, but nvcc was not found. Install the CUDA toolkit, 12.9 or "
                        "later, and put nvcc on PATH or set CUDA_HOME. Or set TILEWEFT_CPU_ONLY=1 to build without it.")
  else()
    message(NOTICE "Tileweft: nvcc was not found, so this build is for the CPU only")
  endif()
endif()

if(TILEWEFT_CUDA)
  include(cmake/architectures.cmake)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    message(FATAL_ERROR "Tileweft needs CUDA 12.9 or later, and ${CMAKE_CUDA_COMPILER} is "
                        "${CMAKE_CUDA_COMPILER_VERSION}. Set TILEWEFT_CPU_ONLY=ON to build without it.")
  endif()
  tileweft_choose_architectures()
  find_package(CUDAToolkit REQUIRED)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
endif()

include(cmake/launchers.cmake)

find_package(Threads REQUIRED)
add_library(tileweft_flags INTERFACE)
target_include_directories(tileweft_flags INTERFACE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(tileweft_flags INTERFACE Threads::Threads)
target_compile_options(tileweft_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;$<$<BOOL:${TILEWEFT_STRICT}>:-Werror>>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;-Wno-deprecated-gpu-targets>"  # CMake 3.25 cannot give nvcc C++20.
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TILEWEFT_STRICT}>>:--Werror=all-warnings>")
