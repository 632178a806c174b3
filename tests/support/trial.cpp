#include "tests/support/trial.hpp"

#include <algorithm>
#include <cmath>

#include "distributed/common/route.hpp"
#include "runtime/counters.hpp"
#include "runtime/text.hpp"
#include "tools/harness/gemm/verify_ranks.hpp"

namespace tileweft::test {
namespace {

std::size_t count_of(const Array& array) {
  std::size_t count = 1;
  for (const std::int64_t size : array.view().sizes) count *= size;
  return count;
}

}  // namespace

int Dice::size(int most) {
  const int any = between(1, most);
  return std::clamp(pick({any, any, any / 8 * 8, any / 8 * 8, any / 128 * 128 + between(-1, 1), between(1, 9)}), 1,
                    most);
}

Storage Dice::storage() {
  const Layout layout = pick({Layout::row_major, Layout::column_major});
  if (between(0, 3) == 0) return {.layout = layout, .line_padding = between(0, 9), .margin = between(0, 9)};
  return {.layout = layout, .line_padding = pick({0, 8}), .margin = 64};
}

GemmSpec Dice::gemm_spec(int most_rows, int most_depth) {
  return {.m = size(most_rows),
          .n = size(most_rows),
          .k = size(most_depth),
          .batches = pick<std::optional<std::int64_t>>({std::nullopt, std::nullopt, 1, 2, 3}),
          .dtype = pick({DType::f16, DType::bf16}),
          .out_dtype = pick({DType::f16, DType::bf16, DType::f32}),
          .alpha = pick({1.0F, -0.5F}),
          .beta = pick({0.0F, 2.0F}),
          .bias = flip(),
          .values = pick({Values::normal, Values::integers}),
          .seed = static_cast<std::uint64_t>(between(0, 1 << 30))};
}

GemmSpec Dice::other_type_spec(int most_rows, int most_depth) {
  GemmSpec spec = gemm_spec(most_rows, most_depth);
  spec.dtype = pick({DType::i8, DType::i8, DType::f32});
  if (spec.dtype == DType::f32) return spec;
  if (flip()) return {spec.m, spec.n, spec.k, spec.batches, DType::i8, DType::i32};
  // Or the sums would pass the largest f16.
  if (spec.values == Values::normal) spec.alpha /= 4096;
  return spec;
}

Sharding Dice::sharding(int ranks, bool has_atomics) {
  Sharding sharding{
      .schedule = all_schedules.at(between(0, all_schedules.size() - 1)), .ranks = ranks, .f32_partials = flip()};
  const std::span strategies = detail::distributed::strategies_of(sharding.operation());
  sharding.strategy = strategies[between(0, static_cast<int>(strategies.size()) - 1)];
  if (sharding.strategy == Strategy::atomic && !has_atomics) sharding.strategy = Strategy::automatic;
  return sharding;
}

Trial::Trial(const GemmSpec& spec, Device device, const GemmStorage& storage, const Sharding& sharding)
    : Trial(spec, std::vector(sharding.ranks, device), storage, sharding) {}

Trial::Trial(const GemmSpec& spec, const std::vector<Device>& devices, const GemmStorage& storage,
             const Sharding& sharding)
    : data(spec), sharding(sharding) {
  data.spec.is_tf32 = devices.front().is_cuda() && spec.dtype == DType::f32;
  for (int rank = 0; rank < sharding.ranks; ++rank) ranks.emplace_back(data, devices[rank], storage, sharding, rank);
}

testing::AssertionResult Trial::is_right() const {
  const GemmSpec& spec = data.spec;
  const auto failure = [&] {
    return testing::AssertionFailure() << fmt::format(
               "{} x {} x {} x {}, {} -> {}, schedule {}, strategy {}, {} ranks: ", spec.batches.value_or(1), spec.m,
               spec.n, spec.k, detail::name_of(spec.dtype), detail::name_of(spec.out_dtype),
               static_cast<int>(sharding.schedule), detail::name_of(sharding.strategy), sharding.ranks);
  };
  for (const PlacedGemm& rank : ranks) {
    if (!rank.d.gaps_are_intact()) return failure() << "memory outside d was written";
  }
  const bool exact = spec.values == Values::integers && sharding.k_split(spec).partial_dtype == DType::f32 &&
                     spec.activation == Activation::none;
  const Verdict verdict = verify_ranks(data, sharding, ranks, {.eps = exact ? std::optional(0.0) : std::nullopt});
  return verdict.passed() ? testing::AssertionSuccess() : failure() << verdict.text();
}

testing::AssertionResult computes_in_world(const Trial& trial, int sm_limit, WorldOptions options) {
  options.heap_bytes = trial.sharding.heap_bytes(trial.data.spec);
  std::vector<Device> devices;
  devices.reserve(trial.ranks.size());
  for (const PlacedGemm& rank : trial.ranks) devices.push_back(rank.d.view().device);
  run_ranks(devices, [&](World& world) { trial.run(world, {world.stream(), {}, sm_limit}); }, options);
  return trial.is_right();
}

void clear_outputs(const Trial& trial) {
  for (const PlacedGemm& rank : trial.ranks) {
    const float zero = 0;
    rank.d.assign({&zero, DType::f32, Device::cpu(), rank.d.view().sizes, {0, 0}});
  }
}

std::vector<float> values_of(const Array& array) {
  std::vector<float> values(count_of(array));
  array.copy_to({values.data(), DType::f32, Device::cpu(), array.view().sizes});
  return values;
}

std::string bytes_of(const Array& array) {
  std::string bytes(count_of(array) * size_of(array.view().dtype), '\0');
  array.copy_to({bytes.data(), array.view().dtype, Device::cpu(), array.view().sizes});
  return bytes;
}

bool is_all_nan(const Array& array) {
  return std::ranges::all_of(values_of(array), [](float value) { return std::isnan(value); });
}

bool counters_are_zero(const detail::Queue& queue) {
  std::array<int, detail::counter_count> counters{};
  detail::copy_and_wait(queue.device, counters.data(), counters_of(queue), sizeof counters, queue.stream);
  return counters == decltype(counters){};
}

}  // namespace tileweft::test
