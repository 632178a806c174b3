# The library is its host code and one back end: the driver that is linked, with its kernels.

add_library(tileweft_host OBJECT
  attention/append.cpp attention/attention.cpp attention/cache_problem.cpp attention/cpu.cpp attention/decode.cpp
  attention/decode_plan.cpp attention/merge.cpp attention/plan.cpp attention/problem.cpp attention/reference.cpp
  conv/choice.cpp conv/cost_model.cpp conv/cpu.cpp conv/depthwise.cpp conv/operands.cpp conv/plan.cpp conv/problem.cpp
  conv/reference.cpp conv/wgrad.cpp
  cpu/parallel_for.cpp cpu/tiles.cpp cpu/vectorized.cpp
  gemm/choice.cpp gemm/cost_model.cpp gemm/cpu.cpp gemm/gemm.cpp gemm/plan.cpp gemm/problem.cpp gemm/reference.cpp
  io/files.cpp io/json.cpp io/json_reader.cpp io/pattern.cpp io/pattern_list.cpp io/safetensors.cpp io/settings.cpp
  io/tensor_folder.cpp
  kernels/copy.cpp kernels/loop_plan.cpp kernels/loop_setup.cpp kernels/placement.cpp
  parallel/delivery.cpp parallel/gather_gemm.cpp parallel/ranks_decode.cpp parallel/route.cpp
  parallel/scatter_gemm.cpp parallel/w4a16_all_reduce.cpp
  runtime/addends.cpp runtime/arguments.cpp runtime/counters.cpp runtime/device.cpp runtime/kernel_table.cpp
  runtime/memory.cpp runtime/overlap.cpp runtime/text.cpp runtime/tier_choice.cpp
  w4a16/arrangement.cpp w4a16/checkpoint.cpp w4a16/checkpoint_config.cpp w4a16/checkpoint_layer.cpp w4a16/choice.cpp
  w4a16/cost_model.cpp w4a16/cpu.cpp w4a16/dequantize.cpp w4a16/export.cpp w4a16/formats.cpp w4a16/gather.cpp
  w4a16/host.cpp w4a16/layout.cpp w4a16/packed_weight.cpp w4a16/packing.cpp w4a16/plan.cpp w4a16/problem.cpp
  w4a16/quantize.cpp w4a16/reference.cpp w4a16/shard.cpp w4a16/w4a16.cpp w4a16/weight.cpp
  w4a16/gptq_zeros.cpp w4a16/known_settings.cpp w4a16/zero_statistics.cpp
  world/barrier.cpp world/collectives.cpp world/environment.cpp world/exchange.cpp world/heap.cpp
  world/host_meeting.cpp world/join.cpp world/mesh.cpp world/roster.cpp world/run_collective.cpp world/run_ranks.cpp
  world/segment_memory.cpp world/sockets.cpp world/state.cpp world/sum.cpp world/symmetric.cpp world/thread_group.cpp
  world/agent_store.cpp world/claim.cpp world/lineage.cpp world/meeting.cpp world/token.cpp
  world/hub.cpp world/nccl_transport.cpp world/network.cpp world/tcp.cpp world/watcher.cpp world/world.cpp)
target_link_libraries(tileweft_host PUBLIC tileweft_flags tileweft_fmt PRIVATE tileweft_eigen tileweft_json)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(cpu/vectorized.cpp PROPERTIES COMPILE_OPTIONS -march=x86-64-v3)
endif()

set(sm90_kernels
  attention/attention_bf16_sm90.cu attention/attention_f16_sm90.cu attention/cache_attention_sm90.cu
  attention/decode_sm90.cu conv/wgrad_sm90.cu
  gemm/gemm_sm90.cu gemm/other_types_gemm_sm90.cu gemm/ping_pong_gemm_sm90.cu gemm/short_split_gemm_sm90.cu gemm/split_gemm_sm90.cu
  gemm/transposed_gemm_sm90.cu
  parallel/gather_gemm_sm90.cu parallel/other_scatter_gemm_sm90.cu parallel/ranks_decode_sm90.cu
  parallel/scatter_gemm_sm90.cu parallel/transposed_gather_gemm_sm90.cu parallel/transposed_scatter_gemm_sm90.cu
  w4a16/w4a16_bf16_sm90.cu w4a16/w4a16_f16_sm90.cu)
set(sm80_kernels
  attention/attention_sm80.cu attention/cache_attention_sm80.cu attention/decode_sm80.cu conv/wgrad_sm80.cu
  gemm/gemm_sm80.cu parallel/gather_gemm_sm80.cu parallel/ranks_decode_sm80.cu parallel/scatter_gemm_sm80.cu
  w4a16/w4a16_sm80.cu)
set(sm70_kernels w4a16/w4a16_sm70.cu)
set(common_kernels
  attention/append.cu attention/merge.cu conv/depthwise.cu conv/sum_slices.cu conv/unfold.cu parallel/couriers.cu
  world/one_shot.cu world/two_shot.cu world/unfused.cu)
set(basic_kernels kernels/copy.cu w4a16/gather_columns.cu)
set(kernels ${sm90_kernels} ${sm80_kernels} ${sm70_kernels} ${common_kernels} ${basic_kernels})
list(TRANSFORM kernels PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set(TILEWEFT_KERNELS ${kernels} PARENT_SCOPE)

if(TILEWEFT_CUDA)
  add_library(tileweft_back_end OBJECT runtime/driver_cuda.cpp runtime/driver_cuda_borrowing.cpp
    runtime/driver_cuda_nccl.cpp runtime/driver_cuda_sharing.cpp)
  foreach(tier IN ITEMS sm70 sm80 sm90)
    tileweft_kernels(tileweft_back_end TIERS ${tier} FILES ${${tier}_kernels})
  endforeach()
  tileweft_kernels(tileweft_back_end TIERS sm80 sm90 FILES ${common_kernels})
  tileweft_kernels(tileweft_back_end TIERS sm70 sm80 sm90 FILES ${basic_kernels})
  target_link_libraries(tileweft_back_end PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  add_library(tileweft_back_end OBJECT runtime/driver_absent.cpp)
endif()
target_link_libraries(tileweft_back_end PUBLIC tileweft_flags tileweft_fmt)

add_library(tileweft SHARED)
add_library(tileweft::tileweft ALIAS tileweft)
target_link_libraries(tileweft PRIVATE tileweft_host tileweft_back_end)
target_link_options(tileweft PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_compile_features(tileweft PUBLIC cxx_std_20)
target_include_directories(tileweft PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
if(NOT SKBUILD)  # A wheel cannot hold the links that a version needs.
  set_target_properties(tileweft PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

# For users' own kernels.
add_library(tileweft_device INTERFACE)
add_library(tileweft::device ALIAS tileweft_device)
set_target_properties(tileweft_device PROPERTIES EXPORT_NAME device)
target_link_libraries(tileweft_device INTERFACE tileweft)
target_compile_options(tileweft_device INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
