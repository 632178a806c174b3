find_package(Boost REQUIRED CONFIG COMPONENTS context)

tileweft_find_sources(sources *.cpp EXCLUDE ^faults/)
add_library(tileweft_emulator OBJECT ${sources})
target_include_directories(tileweft_emulator BEFORE PUBLIC twins "${PROJECT_SOURCE_DIR}")
target_link_libraries(tileweft_emulator PUBLIC tileweft_flags tileweft_fmt Boost::context)
target_compile_options(tileweft_emulator PUBLIC -fno-strict-aliasing)

# Compiles kernel files, unchanged, as C++ for the emulator. The address sanitizer's calls go to hooks.cpp, and
# the line tables let a report name them.
function(tileweft_emulated_kernels target)
  set(wrappers)
  foreach(source IN LISTS ARGN)
    get_filename_component(source "${source}" ABSOLUTE)
    get_filename_component(name "${source}" NAME_WE)
    set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${name}.emulated.cpp")
    file(RELATIVE_PATH source "${PROJECT_SOURCE_DIR}" "${source}")  # So that an edited copy can stand in for it.
    file(CONFIGURE OUTPUT "${wrapper}" CONTENT "#include \"${source}\"\n")
    list(APPEND wrappers "${wrapper}")
  endforeach()
  add_library(${target} OBJECT ${wrappers})
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)  # Their time goes into generating code.
  target_link_libraries(${target} PUBLIC tileweft_emulator)
  target_compile_definitions(${target} PRIVATE _GLIBCXX_ASSERTIONS)
  target_compile_options(${target} PRIVATE -O1 -g1 -Wno-subobject-linkage
    -fsanitize=kernel-address,alignment,shift,signed-integer-overflow,integer-divide-by-zero
    -fno-sanitize-recover=alignment,shift,signed-integer-overflow,integer-divide-by-zero
    --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
  target_link_options(${target} INTERFACE -fsanitize=alignment)
endfunction()

# The tests of operations, on those kernels. Of an inline function, the linker keeps the first copy. So the order gives
# the emulator its plain copies, and the kernels their instrumented ones.
function(tileweft_emulated_program target kernels)
  add_executable(${target})
  target_link_libraries(${target} PRIVATE tileweft_emulator ${kernels} ${ARGN} tileweft_operation_tests tileweft_host)
endfunction()

add_subdirectory(faults)
