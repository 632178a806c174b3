add_library(tileweft_harness STATIC
  array.cpp attention_data.cpp gemm_data.cpp key_cache.cpp payload.cpp placed_attention.cpp placed_decode.cpp
  placed_gemm.cpp random.cpp remote.cpp remote_step.cpp sharded_w4a16.cpp sharding.cpp shared_verdict.cpp stress.cpp
  timing.cpp trace.cpp verdict.cpp verify.cpp verify_attention.cpp verify_ranks.cpp verify_wgrad.cpp
  w4a16_data.cpp wgrad_data.cpp)
target_include_directories(tileweft_harness PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(tileweft_harness PUBLIC tileweft_flags tileweft_fmt)

# Programs that run the patterns of remote access link this beside the back end.
add_library(tileweft_harness_kernels INTERFACE)
if(TILEWEFT_sm80_CODE OR TILEWEFT_sm90_CODE)
  add_library(tileweft_remote_kernels OBJECT)
  tileweft_kernels(tileweft_remote_kernels TIERS sm80 sm90 FILES remote_step.cu)
  target_link_libraries(tileweft_remote_kernels PRIVATE tileweft_harness)
  target_sources(tileweft_harness_kernels INTERFACE $<TARGET_OBJECTS:tileweft_remote_kernels>)
endif()
