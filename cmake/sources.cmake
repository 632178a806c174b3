# Finding a folder's sources, and compiling them in few translation units.

# Sets `result` to the files under the current folder that match a pattern, less those that match EXCLUDE.
function(tileweft_find_sources result pattern)
  cmake_parse_arguments(ARG "" "EXCLUDE" "" ${ARGN})
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" "${pattern}")
  if(ARG_EXCLUDE)
    list(FILTER files EXCLUDE REGEX "${ARG_EXCLUDE}")
  endif()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

# In a unity build, the target's C++ files make one translation unit for each top folder. Most of a small file's time
# goes into parsing headers, which then happens once. So names in anonymous namespaces must differ within a folder.
function(tileweft_group_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    set(group top)
    if(source MATCHES "^(\\.\\./(src/|tools/)?)?((gemm/|harness/)?[a-z0-9]+)/")
      string(MAKE_C_IDENTIFIER "${CMAKE_MATCH_3}" group)
    endif()
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
