// A GEMM with an epilogue of its own. It scales each row, as a folded RMSNorm does, and then caps the logits softly.

#include <cuda_bf16.h>

#include <cmath>
#include <cstdio>

#include "tileweft/custom_gemm.hpp"

namespace {

struct ScaleAndCap {
  const float* row_scales;
  float cap;

  __host__ __device__ float operator()(float value, int /*batch*/, int row, int /*column*/) const {
    return cap * tanhf(value * row_scales[row] / cap);
  }
};

/// Memory that the host and the GPU both reach, filled with small integers.
template <class Element>
Element* numbers(std::size_t count, std::size_t period) {
  Element* data = nullptr;
  if (cudaMallocManaged(&data, count * sizeof(Element)) != cudaSuccess) throw std::runtime_error("there is no GPU");
  for (std::size_t i = 0; i < count; ++i) data[i] = static_cast<float>(i % period) - 2;
  return data;
}

}  // namespace

int main() try {
  using tileweft::DType;
  constexpr std::int64_t m = 300;
  constexpr std::int64_t n = 520;
  constexpr std::int64_t k = 136;
  const auto* a = numbers<__nv_bfloat16>(m * k, 5);
  const auto* b = numbers<__nv_bfloat16>(n * k, 7);
  auto* d = numbers<float>(m * n, 1);
  const ScaleAndCap epilogue{.row_scales = numbers<float>(m, 11), .cap = 30};

  const auto gpu = tileweft::Device::cuda();
  tileweft::custom_gemm({a, DType::bf16, gpu, {m, k}}, {b, DType::bf16, gpu, {n, k}}, {d, DType::f32, gpu, {m, n}},
                        epilogue);
  cudaDeviceSynchronize();

  for (int i = 0; i < m * n; ++i) {
    float sum = 0;
    for (int j = 0; j < k; ++j) sum += float{a[i / n * k + j]} * float{b[i % n * k + j]};
    if (!(std::abs(d[i] - epilogue(sum, 0, i / int{n}, 0)) < 1e-4F)) throw std::runtime_error("an element is wrong");
  }
  std::puts("every element is right");
} catch (const std::exception& error) {
  std::fprintf(stderr, "custom_epilogue: %s\n", error.what());
  return 1;
}
