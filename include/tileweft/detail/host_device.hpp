#pragma once

// For what the device API shares with host code. Without it, users would need nvcc's --expt-relaxed-constexpr.
#ifdef __CUDACC__
#define TILEWEFT_HOST_DEVICE __host__ __device__
#else
#define TILEWEFT_HOST_DEVICE
#endif
