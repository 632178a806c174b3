#pragma once

// For what the device API shares with host code. Without it, users would need nvcc's --expt-relaxed-constexpr.
#ifdef __CUDACC__
#define TILEWEFT_HOST_DEVICE __host__ __device__
#else
#define TILEWEFT_HOST_DEVICE
#endif

// For the arithmetic that kernels share with the CPU back end. A kernel's loops over registers must be unrolled.
#ifdef __CUDACC__
#define TILEWEFT_ANYWHERE __host__ __device__ __forceinline__
#else
#define TILEWEFT_ANYWHERE inline
#endif
#ifdef __CUDA_ARCH__
#define TILEWEFT_UNROLL _Pragma("unroll")
#define TILEWEFT_NO_UNROLL _Pragma("unroll 1")
#else
#define TILEWEFT_UNROLL
#define TILEWEFT_NO_UNROLL
#endif
