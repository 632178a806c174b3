foreach(program IN ITEMS gemm_choices w4a16_choices wgrad_choices)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE tileweft_harness tileweft_host tileweft_back_end)
endforeach()
