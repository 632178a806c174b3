tileweft_find_sources(sources *.cpp)
add_library(tileweft_harness STATIC ${sources})
tileweft_group_by_folder(tileweft_harness)
target_include_directories(tileweft_harness PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(tileweft_harness PUBLIC tileweft_flags tileweft_fmt)

# Programs that run the patterns of remote access link this beside the back end.
add_library(tileweft_harness_kernels INTERFACE)
if(TILEWEFT_sm80_CODE OR TILEWEFT_sm90_CODE)
  add_library(tileweft_remote_kernels OBJECT)
  tileweft_kernels(tileweft_remote_kernels TIERS sm80 sm90 FILES comm/remote_step.cu)
  target_link_libraries(tileweft_remote_kernels PRIVATE tileweft_harness)
  target_sources(tileweft_harness_kernels INTERFACE $<TARGET_OBJECTS:tileweft_remote_kernels>)
endif()
