#pragma once

#include <gtest/gtest.h>

#include <array>
#include <initializer_list>
#include <string>
#include <vector>

#include "tools/harness/gemm/placed_gemm.hpp"

namespace tileweft::test {

using namespace harness;

inline constexpr std::array all_schedules{
    Schedule::all_gather_a, Schedule::all_gather_b, Schedule::reduce_scatter_a, Schedule::reduce_scatter_b,
    Schedule::all_gather_k, Schedule::all_reduce,   Schedule::all_scatter};

/// A seeded source of choices that are the same with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : seed_(seed) {}

  int between(int least, int most) {
    return least + static_cast<int>(random_bits(seed_, rolls_++) % (most - least + 1));
  }
  bool flip() { return between(0, 1) == 1; }
  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return std::data(values)[between(0, static_cast<int>(values.size()) - 1)];
  }

  /// Up to `most`, and often tiny, or at or beside a multiple of 8 or 128.
  int size(int most);
  Activation activation() { return static_cast<Activation>(between(1, activation_names.size() - 1)); }
  Storage storage();
  GemmStorage gemm_storage() { return {storage(), storage(), storage(), storage()}; }
  GemmSpec gemm_spec(int most_rows, int most_depth);
  /// Of i8 or f32.
  GemmSpec other_type_spec(int most_rows, int most_depth);
  Sharding sharding(int ranks, bool has_atomics = true);

 private:
  std::uint64_t seed_;
  std::uint64_t rolls_ = 0;
};

/// A GEMM, placed on every rank and ready to run.
struct Trial {
  Trial(const GemmSpec& spec, Device device, const GemmStorage& storage = {}, const Sharding& sharding = {});

  /// With each rank on its own device.
  Trial(const GemmSpec& spec, const std::vector<Device>& devices, const GemmStorage& storage, const Sharding& sharding);

  void run(World& world, const Launch& launch = {}) const { ranks[world.rank()].run(&world, launch); }
  /// Whether every output is right (on integers, exact), and nothing around the outputs was written.
  [[nodiscard]] testing::AssertionResult is_right() const;

  GemmData data;
  Sharding sharding;
  std::vector<PlacedGemm> ranks;
};

/// Runs it in a world whose heap is no larger than `heap_bytes_for` says, and checks it.
testing::AssertionResult computes_in_world(const Trial& trial, int sm_limit = 0, WorldOptions options = {});
/// Sets them to zero, so that a NaN afterwards was written by a call.
void clear_outputs(const Trial& trial);

/// The elements in row-major order.
std::vector<float> values_of(const Array& array);
/// Their bytes.
std::string bytes_of(const Array& array);
bool is_all_nan(const Array& array);
/// Once its work has ended.
bool counters_are_zero(const detail::Queue& queue);

}  // namespace tileweft::test
