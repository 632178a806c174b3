// Each rank passes a message to the next, around a ring, from inside one kernel, and does so many times with no
// barrier on the host. Run it under torchrun or mpirun, or alone, when it talks to itself.

#include <cstdio>
#include <vector>

#include "tileweft/device.hpp"
#include "tileweft/tileweft.hpp"

namespace {

namespace device = tileweft::device;

constexpr int blocks = 8;
constexpr int block_floats = 4096;

/// Adds the previous rank's `values` to `total`. Each block has two channels, of a `Signal` for each rank.
__global__ void pass_on(tileweft::DeviceHandle world, const float* values, float* inbox, tileweft::Signal* channels,
                        float* total) {
  const int next = (world.rank + 1) % world.size;
  const int previous = (world.rank + world.size - 1) % world.size;
  const std::size_t first = std::size_t{blockIdx.x} * block_floats;
  tileweft::Signal* is_empty = channels + std::size_t{2} * blockIdx.x * world.size;
  tileweft::Signal* is_full = is_empty + world.size;

  // The last launch has finished with the inbox. Without this, a quick sender could overwrite an unread message.
  if (threadIdx.x == 0) {
    device::signal(world, is_empty, previous);
    device::wait(world, is_empty, next);
  }
  __syncthreads();
  device::block::put(world, inbox + first, values + first, block_floats, next);
  __syncthreads();
  if (threadIdx.x == 0) {
    device::signal(world, is_full, next);
    device::wait(world, is_full, previous);  // If it fails, `synchronize` throws.
  }
  __syncthreads();
  for (std::size_t i = first + threadIdx.x; i < first + block_floats; i += blockDim.x) total[i] += inbox[i];
}

}  // namespace

int main() try {
  tileweft::World world = tileweft::World::from_environment();
  if (!world.device().is_cuda()) throw std::runtime_error("there is no GPU");
  cudaSetDevice(world.device().index);

  // Only the inbox and the channels need to be symmetric.
  constexpr std::int64_t floats = std::int64_t{blocks} * block_floats;
  const tileweft::Symmetric inbox = world.allocate(tileweft::DType::f32, {floats});
  const tileweft::Symmetric channels = world.allocate_bytes(sizeof(tileweft::Signal) * 2 * blocks * world.size());
  const tileweft::Symmetric values = world.allocate(tileweft::DType::f32, {floats});
  const tileweft::Symmetric total = world.allocate(tileweft::DType::f32, {floats});

  constexpr int rounds = 20;
  std::vector<float> host(floats);
  for (int round = 0; round < rounds; ++round) {
    host.assign(floats, static_cast<float>(world.rank() + round));
    cudaMemcpyAsync(values.data<float>(), host.data(), sizeof(float) * floats, cudaMemcpyDefault, world.stream());
    pass_on<<<blocks, 256, 0, world.stream()>>>(world.device_handle(), values.data<float>(), inbox.data<float>(),
                                                channels.data<tileweft::Signal>(), total.data<float>());
  }
  cudaMemcpyAsync(host.data(), total.data<float>(), sizeof(float) * floats, cudaMemcpyDefault, world.stream());
  world.synchronize();

  const int expected = rounds * ((world.rank() + world.size() - 1) % world.size()) + rounds * (rounds - 1) / 2;
  if (host != std::vector(floats, static_cast<float>(expected))) throw std::runtime_error("a message is wrong");
  std::printf("rank %d of %d got all %d messages\n", world.rank(), world.size(), rounds);
} catch (const std::exception& error) {
  std::fprintf(stderr, "message_passing: %s\n", error.what());
  return 1;
}
