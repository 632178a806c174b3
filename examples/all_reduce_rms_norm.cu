// The end of a tensor-parallel layer, in one kernel: all-reduce, add the residual, and normalise each token. Run it
// under torchrun or mpirun, or alone. It is a lesson in the device API; a model should call the library's own
// `tileweft::all_reduce_rms_norm`.

#include <cuda_bf16.h>

#include <cmath>
#include <cstdio>
#include <vector>

#include "tileweft/device.hpp"
#include "tileweft/tileweft.hpp"

namespace {

namespace device = tileweft::device;
using Bf16 = __nv_bfloat16;

constexpr int tokens = 16;
constexpr int width = 4096;
constexpr int threads = width / 8;

struct alignas(16) Eight {
  std::array<Bf16, 8> values;
};

/// A block takes one token. `partial` is symmetric, and every rank ends with the same `residual` and `normed`.
__global__ void all_reduce_rms_norm(tileweft::DeviceHandle world, const Eight* partial, Eight* residual,
                                    Eight* normed) {
  __shared__ std::array<float, threads / 32> warp_squares;
  const unsigned own = blockIdx.x * threads + threadIdx.x;

  // A block that has started says that its rank's earlier kernels, which wrote `partial`, have ended.
  const bool met = device::block::barrier(world);
  std::array<float, 8> sums{};
  for (int rank = 0; rank <= world.size; ++rank) {
    const Eight term = rank < world.size ? device::load(world, partial + own, rank) : residual[own];
    for (int i = 0; i < 8; ++i) sums[i] += met ? __bfloat162float(term.values[i]) : NAN;
  }

  float squares = 0;
  for (const float sum : sums) squares += sum * sum;
  for (int mask = 1; mask < 32; mask *= 2) squares += __shfl_xor_sync(~0U, squares, mask);
  if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
  // No rank may go on to overwrite its `partial` while another is reading it. This also joins the block's threads.
  device::block::barrier(world);

  squares = 0;
  for (const float part : warp_squares) squares += part;
  const float scale = rsqrtf(squares / width + 1e-6F);
  for (int i = 0; i < 8; ++i) {
    residual[own].values[i] = __float2bfloat16(sums[i]);
    normed[own].values[i] = __float2bfloat16(sums[i] * scale);
  }
}

}  // namespace

int main() try {
  tileweft::World world = tileweft::World::from_environment();
  if (!world.device().is_cuda()) throw std::runtime_error("there is no GPU");
  cudaSetDevice(world.device().index);
  const auto zeros = [&] { return world.allocate(tileweft::DType::bf16, {tokens, width}); };
  const tileweft::Symmetric partial = zeros();
  const tileweft::Symmetric residual = zeros();
  const tileweft::Symmetric normed = zeros();

  // The first layer adds to the even columns and the second to the odd ones, twice as much.
  std::vector<Bf16> host(std::size_t{tokens} * width);
  for (std::size_t layer = 0; layer < 2; ++layer) {
    for (std::size_t i = 0; i < host.size(); ++i)
      host[i] = __float2bfloat16(i % 2 == layer ? static_cast<float>((layer + 1) * (world.rank() + 1)) : 0);
    cudaMemcpyAsync(partial.data<Bf16>(), host.data(), sizeof(Bf16) * host.size(), cudaMemcpyDefault, world.stream());
    all_reduce_rms_norm<<<tokens, threads, 0, world.stream()>>>(world.device_handle(), partial.data<Eight>(),
                                                                residual.data<Eight>(), normed.data<Eight>());
  }
  std::vector<Bf16> sums(host.size());
  cudaMemcpyAsync(sums.data(), residual.data<Bf16>(), sizeof(Bf16) * host.size(), cudaMemcpyDefault, world.stream());
  cudaMemcpyAsync(host.data(), normed.data<Bf16>(), sizeof(Bf16) * host.size(), cudaMemcpyDefault, world.stream());
  world.synchronize();

  const int total = world.size() * (world.size() + 1) / 2;
  for (std::size_t i = 0; i < host.size(); ++i) {
    const auto is_near = [&](Bf16 value, float unit) {
      return std::abs(__bfloat162float(value) / unit / static_cast<float>(i % 2 + 1) - 1) < 0.01F;
    };
    if (!is_near(sums[i], static_cast<float>(total)) || !is_near(host[i], 1 / std::sqrt(2.5F)))
      throw std::runtime_error("a result is wrong");
  }
  std::printf("rank %d of %d is right\n", world.rank(), world.size());
} catch (const std::exception& error) {
  std::fprintf(stderr, "all_reduce_rms_norm: %s\n", error.what());
  return 1;
}
