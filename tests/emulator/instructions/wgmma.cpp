#include "tileweft/detail/ptx/wgmma.hpp"

#include <algorithm>

#include "cpu/vectorized.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/numbers.hpp"
#include "tests/emulator/machine.hpp"

namespace tileweft::emulator {
namespace {

using detail::Major;

constexpr int rows = 16;
constexpr int depth = 16;
/// A NaN that no arithmetic makes.
constexpr std::uint32_t in_flight = 0x7FC0DEAD;

Actor tensor_core_of(const Thread& thread) {
  return thread.block.actor.unit(Actor::Unit::wgmma, thread.index / warp_size);
}

/// Calls `action(register, value)` for each element of an accumulator.
template <class Action>
void for_each_sum(TensorCore::Sums& sums, const Action& action) {
  for (int lane = 0; lane < warp_size; ++lane) {
    for (int i = 0; i < std::ssize(sums.values) / warp_size; ++i) {
      const int row = lane / 4 + 8 * (i / 2 % 2);
      const int column = 8 * (i / 4) + 2 * (lane % 4) + i % 2;
      action(sums.registers[lane][i], sums.values[column * rows + row]);
    }
  }
}

/// Rows `first` to `first + count` of the operand that `descriptor` names, each of 32 bytes.
void read_operand(std::vector<float>& values, std::uint64_t descriptor, Major major, DType type, int first, int count) {
  const auto field = [&](unsigned bit) { return static_cast<std::uint32_t>(descriptor >> bit & 0x3FFFU) * 16; };
  require((descriptor & 0xFFFFC000C000C000U) == std::uint64_t{1} << 62U,
          "descriptor {:#x} has stray bits, or lacks the 128-byte swizzle", descriptor);
  const std::uint32_t start = field(0) - SharedMemory::base_address;
  const std::uint32_t leading = field(16);
  const std::uint32_t stride = field(32);
  Thread& thread = *running();
  BulkAccess read({tensor_core_of(thread), thread.site, Way::read, Proxy::async}, thread.view);

  static std::vector<std::uint16_t> bits;
  bits.resize(static_cast<std::size_t>(count) * depth);
  const bool along_k = major == Major::k;
  for (int row = first; row < first + count; row += along_k ? 1 : 8) {
    for (int k = 0; k < depth; k += along_k ? 8 : 1) {
      const std::uint32_t offset = along_k ? row / 8 * stride + row % 8 * 128 + k * 2
                                           : row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128;
      const auto* eight = reinterpret_cast<const std::uint16_t*>(
          thread.block.shared.touch(SharedMemory::swizzled(start + offset), read));
      std::uint16_t* to = &bits[(row - first) * depth + k];
      for (int i = 0; i < 8; ++i) to[along_k ? i : i * depth] = eight[i];
    }
  }
  values.resize(bits.size() * 2 / size_of(type));
  if (size_of(type) == 2) {
    return (type == DType::f16 ? detail::cpu::widen_f16 : detail::cpu::widen_bf16)(bits.data(), values.data(),
                                                                                   count * depth);
  }
  for (const auto* next = reinterpret_cast<const std::byte*>(bits.data()); float& value : values) {
    // Of a float, only the first 19 bits count. A byte has no more.
    value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(detail::load_element(next, type)) & ~0x1FFFU);
    next += size_of(type);
  }
}

/// An i8 product accumulates integers, kept here as the bits of floats. One instruction's sums are exact as floats.
void multiply_bytes(const std::vector<float>& a, const std::vector<float>& b, std::vector<float>& sums) {
  std::vector<float> terms(sums.size());
  detail::cpu::multiply_add(b.data(), a.data(), terms.data(), static_cast<int>(sums.size()) / rows, rows, 2 * depth);
  std::ranges::transform(sums, terms, sums.begin(), [](float sum, float term) {
    return detail::add_as_integers(sum, std::bit_cast<float>(static_cast<std::int32_t>(term)));
  });
}

/// As `read_operand`, from the lanes' registers.
void read_fragments(std::vector<float>& values, TensorCore& core, const std::array<Wgmma*, warp_size>& lanes) {
  values.resize(std::size_t{rows} * depth);
  const auto widen = lanes[0]->type == DType::f16 ? detail::cpu::widen_f16 : detail::cpu::widen_bf16;
  for (int lane = 0; lane < warp_size; ++lane) {
    const detail::Fragment& fragment = *lanes[lane]->fragment;
    core.operands.push_back({&fragment, fragment, now()});
    for (int i = 0; i < 4; ++i)
      widen(&fragment[i], &values[(lane / 4 + i % 2 * 8) * depth + i / 2 * 8 + lane % 4 * 2], 2);
  }
}

TensorCore::Sums& take_over(TensorCore& core, const std::array<Wgmma*, warp_size>& lanes) {
  for (TensorCore::Sums& sums : core.sums) {
    if (sums.registers[0] != lanes[0]->sums) continue;
    require(std::ssize(sums.values) == rows * lanes[0]->columns,
            "wgmma of two shapes are in flight on the same accumulator");
    return sums;
  }
  TensorCore::Sums& sums = core.sums.emplace_back();
  std::ranges::transform(lanes, sums.registers.begin(),
                         [](const Wgmma* lane) { return static_cast<float*>(lane->sums); });
  sums.values.resize(static_cast<std::size_t>(rows) * lanes[0]->columns);
  for_each_sum(sums, [](float& held, float& value) { value = std::exchange(held, std::bit_cast<float>(in_flight)); });
  return sums;
}

void retire(Warp& warp, int pending) {
  TensorCore& core = warp.tensor_core;
  const Time ended = core.batches.wait(pending);
  const Clock read = Clock().with({{tensor_core_of(*running()), Progress::until(ended)}});
  for (Thread* lane : warp.lanes) lane->view.acquire(read);
  std::erase_if(core.operands, [&](const TensorCore::Operand& operand) {
    require(*operand.registers == operand.values, "a fragment was written while wgmma was reading it");
    return operand.use <= ended;
  });
  core.sums.remove_if([&](TensorCore::Sums& sums) {
    if (sums.last_use > ended) return false;
    for_each_sum(sums, [](float& held, float value) {
      require(std::bit_cast<std::uint32_t>(std::exchange(held, value)) == in_flight,
              "an accumulator was written while wgmma had it");
    });
    return true;
  });
}

}  // namespace

// The product can be formed at once: its operands may not change, nor its result be seen, until the wait.
void issue(Wgmma operation, const Site& site) {
  warp_wide(site, operation, [&](const std::array<Wgmma*, warp_size>& lanes) {
    TensorCore& core = running()->warp.tensor_core;
    require(core.fenced, "wgmma has no wgmma_fence before its batch");
    for (const Wgmma* lane : lanes)
      require(lane->a == operation.a && lane->b == operation.b, "the lanes' descriptors differ");
    TensorCore::Sums& sums = take_over(core, lanes);
    sums.last_use = now();
    core.batches.add();
    if (!operation.accumulate) std::ranges::fill(sums.values, 0.0F);

    static std::vector<float> a;
    static std::vector<float> b;
    const int warp = running()->index / warp_size % detail::warps_per_warpgroup;
    if (operation.fragment != nullptr) {
      read_fragments(a, core, lanes);
    } else {
      read_operand(a, operation.a, operation.a_major, operation.type, warp * rows, rows);
    }
    read_operand(b, operation.b, operation.b_major, operation.type, 0, operation.columns);
    if (operation.type == DType::i8) return multiply_bytes(a, b, sums.values);
    detail::cpu::multiply_add(b.data(), a.data(), sums.values.data(), operation.columns, rows,
                              2 * depth / size_of(operation.type));
  });
}

}  // namespace tileweft::emulator

namespace tileweft::detail::ptx {

void wgmma_fence(Site site) {
  emulator::meet_warp(site, nullptr, [](emulator::Warp& warp) { warp.tensor_core.fenced = true; });
}

void wgmma_commit(Site site) {
  emulator::meet_warp(site, nullptr, [](emulator::Warp& warp) {
    warp.tensor_core.batches.commit();
    warp.tensor_core.fenced = false;
  });
}

void wgmma_wait(int pending, const Site& site) {
  emulator::meet_warp(site, nullptr, [pending](emulator::Warp& warp) { emulator::retire(warp, pending); });
}

}  // namespace tileweft::detail::ptx
