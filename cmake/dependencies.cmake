# Header-only libraries, each as a target tileweft_<name>. One is downloaded only if it is not installed.

include(FetchContent)

function(tileweft_headers name)
  cmake_parse_arguments(ARG "" "TARGET;INCLUDE;URL;SHA256" "PACKAGE" ${ARGN})
  add_library(tileweft_${name} INTERFACE)
  find_package(${ARG_PACKAGE} QUIET CONFIG)
  if(TARGET ${ARG_TARGET})
    target_link_libraries(tileweft_${name} INTERFACE ${ARG_TARGET})
  else()
    # No such subdirectory exists, so the library's own CMake files are not run.
    FetchContent_Declare(tileweft_${name} URL "${ARG_URL}" URL_HASH SHA256=${ARG_SHA256} SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(tileweft_${name})
    target_include_directories(tileweft_${name} SYSTEM INTERFACE "${tileweft_${name}_SOURCE_DIR}/${ARG_INCLUDE}")
  endif()
endfunction()

tileweft_headers(eigen PACKAGE Eigen3 3.4 TARGET Eigen3::Eigen INCLUDE .
  URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.bz2
  SHA256 b4c198460eba6f28d34894e3a5710998818515104d6e74e5cc331ce31e46e626)
tileweft_headers(fmt PACKAGE fmt 9 TARGET fmt::fmt-header-only INCLUDE include
  URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
  SHA256 5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
tileweft_headers(json PACKAGE nlohmann_json 3.11 TARGET nlohmann_json::nlohmann_json INCLUDE include
  URL https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
  SHA256 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)
tileweft_headers(cli11 PACKAGE CLI11 2.1 TARGET CLI11::CLI11 INCLUDE include
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz
  SHA256 26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb)

# Other versions of fmt have other functions to compile, so they stay inline.
find_package(fmt 9 QUIET CONFIG)
if(NOT fmt_FOUND OR fmt_VERSION VERSION_LESS 10)
  add_library(tileweft_fmt_code STATIC "${PROJECT_SOURCE_DIR}/src/runtime/fmt_code.cpp")
  if(fmt_FOUND)
    set_target_properties(tileweft_fmt PROPERTIES INTERFACE_LINK_LIBRARIES "")
    target_include_directories(tileweft_fmt SYSTEM INTERFACE
      "$<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>")
  endif()
  target_include_directories(tileweft_fmt_code SYSTEM PRIVATE "$<TARGET_PROPERTY:tileweft_fmt,INTERFACE_INCLUDE_DIRECTORIES>")
  target_link_libraries(tileweft_fmt INTERFACE tileweft_fmt_code)
endif()
