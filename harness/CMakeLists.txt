add_library(tileweft_harness STATIC
  array.cpp attention_data.cpp gemm_data.cpp placed_attention.cpp placed_gemm.cpp random.cpp sharded_w4a16.cpp
  sharding.cpp timing.cpp verdict.cpp verify.cpp verify_attention.cpp verify_wgrad.cpp w4a16_data.cpp
  wgrad_data.cpp)
target_include_directories(tileweft_harness PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(tileweft_harness PUBLIC tileweft_flags tileweft_fmt)
