# What the compilers are run through: ccache if it is installed, and for kernels in a checked build, a script.

set(kernel_script)
if(TILEWEFT_STRICT OR TILEWEFT_TESTS)
  set(kernel_script "${PROJECT_SOURCE_DIR}/scripts/compile-kernel.sh")
endif()

find_program(TILEWEFT_CCACHE ccache)
if(TILEWEFT_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Depend mode hashes every header. The default would preprocess a kernel for one architecture, and miss a change to
  # another's code.
  set(settings "${CMAKE_COMMAND}" -E env CCACHE_DEPEND=1 "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}")
  set(CMAKE_CXX_COMPILER_LAUNCHER ${settings} "${TILEWEFT_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER
    ${settings} "CCACHE_PREFIX=${kernel_script}" "CCACHE_EXTRAFILES=${kernel_script}" "${TILEWEFT_CCACHE}")
else()
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${kernel_script})
endif()
