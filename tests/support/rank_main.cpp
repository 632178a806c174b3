// One rank of a job in which a rank meets with an accident: NAME RANK SIZE cpu|cuda VICTIM SIGNAL joining|calling.
// A survivor prints its error and how long that took, then makes a new world with the others.

#include <fmt/format.h>

#include <csignal>
#include <thread>

#include "comm/bootstrap/sockets/mesh.hpp"
#include "runtime/memory.hpp"
#include "tileweft/collectives.hpp"
#include "tools/harness/comm/stress.hpp"

namespace {

using namespace std::chrono_literals;
using namespace tileweft;

constexpr WorldOptions brief{.heap_bytes = harness::stress_heap_bytes, .timeout = 2s};

/// Only an error ends it.
[[noreturn]] void keep_calling(World& world) {
  const Symmetric memory = world.allocate(DType::f32, {200'000});
  for (;;) {
    all_reduce(world, memory.view(), memory.view());
    all_reduce(world, memory.view().slice(0, {0, 64}), memory.view().slice(0, {0, 64}));
    world.synchronize();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::string& name = words.at(0);
  const int rank = std::stoi(words.at(1));
  const int size = std::stoi(words.at(2));
  const Device device = words.at(3) == "cpu" ? Device::cpu() : Device::cuda();
  const int victim = std::stoi(words.at(4));
  const int signal = std::stoi(words.at(5));
  const bool while_joining = words.at(6) == "joining";

  // Starting CUDA takes longer than the deadline.
  static_cast<void>(detail::processor_count(device));
  detail::comm::Mesh(detail::comm::Token(name + " ready"), rank, size, 100).all_gather({});
  if (rank == victim && signal == 0) return 0;

  const auto start = std::chrono::steady_clock::now();
  try {
    if (rank == victim && while_joining) {
      const detail::comm::Mesh mesh(detail::comm::Token(name), rank, size, 100);
      std::raise(signal);
    }
    World world = World::meet(name, rank, size, device, brief);
    std::jthread accident;
    if (rank == victim) {
      accident = std::jthread([signal] {
        std::this_thread::sleep_for(200ms);
        std::raise(signal);
      });
    }
    keep_calling(world);
  } catch (const Error& error) {
    fmt::print("{} [{:.2f} s]\n", error.what(),
               std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }

  World world =
      World::meet(name + " again", rank - (rank > victim ? 1 : 0), size - 1, device, {.heap_bytes = brief.heap_bytes});
  if (harness::stress_collectives(world, {.calls = 20, .largest_log2 = 14}).passed())
    fmt::print("the new world is right\n");
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
