#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "runtime/driver/context.hpp"
#include "runtime/fail.hpp"
#include "runtime/text.hpp"

// What the files of the CUDA driver share.

namespace tileweft::detail::driver {

inline void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next check would report it again.
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::driver, "CUDA could not {}: {}",
       action, cudaGetErrorString(status));
}

/// Allows one-time set-up for a scope, even if the first call comes while a graph is being captured.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

inline void check_allocation(cudaError_t status, int gpu, std::size_t bytes) {
  if (status != cudaErrorMemoryAllocation) return check(status, "allocate memory");
  cudaGetLastError();
  std::size_t free = 0;
  std::size_t total = 0;
  cudaMemGetInfo(&free, &total);
  fail(ErrorKind::out_of_memory, "too little memory on cuda:{}: {} more is needed, and {} of {} is free", gpu,
       bytes_text(static_cast<double>(bytes)), bytes_text(static_cast<double>(free)),
       bytes_text(static_cast<double>(total)));
}

/// A function of the driver, which we do not link to.
template <class Function>
Function* from_driver(const std::string& name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name.c_str(), &function, 12000, cudaEnableDefault), "find " + name);
  return reinterpret_cast<Function*>(function);
}

#define TILEWEFT_FROM_DRIVER(name) from_driver<decltype(name)>(#name)

inline void check(CUresult status, std::string_view action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  from_driver<decltype(cuGetErrorString)>("cuGetErrorString")(status, &reason);
  fail(ErrorKind::driver, "CUDA could not {}: {}", action, reason == nullptr ? "unknown error" : reason);
}

}  // namespace tileweft::detail::driver
