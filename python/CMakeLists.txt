find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE
  native/attention.cpp native/collectives.cpp native/conv.cpp native/decode.cpp native/framework.cpp native/gemm.cpp
  native/module.cpp native/moe.cpp native/norm.cpp native/parallel_gemm.cpp native/sampling.cpp native/views.cpp native/w4a16.cpp
  native/weights.cpp native/world.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_link_libraries(_core PRIVATE tileweft tileweft_flags)
target_include_directories(_core PRIVATE "${PROJECT_SOURCE_DIR}")
target_compile_definitions(_core PRIVATE TILEWEFT_VERSION="${PROJECT_VERSION}")

set(package "${CMAKE_CURRENT_BINARY_DIR}/tileweft")
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
nanobind_add_stub(_core_stub MODULE _core OUTPUT "${package}/_core.pyi" PYTHON_PATH "${package}" DEPENDS _core
  PATTERN_FILE "${CMAKE_CURRENT_SOURCE_DIR}/native/stub_imports.txt")

if(SKBUILD)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core DESTINATION .)
  install(FILES "${package}/_core.pyi" DESTINATION .)
  return()
endif()

# Outside pip, build/python is made into an importable package, of links to the sources. Links to sources that are
# gone are removed, or the build could write through one.
file(MAKE_DIRECTORY "${package}")
file(GLOB links "${package}/*")
foreach(link IN LISTS links)
  if(NOT EXISTS "${link}")
    file(REMOVE "${link}")
  endif()
endforeach()
file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/tileweft" tileweft/*)
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/tileweft/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()
